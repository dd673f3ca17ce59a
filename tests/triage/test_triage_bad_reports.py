"""Every command that takes a report says clearly what is wrong with it."""

import pytest
from made_reports import result, write_report

from fmha_harness import FmhaArgs

COMMANDS = pytest.mark.parametrize(
    "args",
    [
        ("shrink", "bad.jsonl"),
        ("report", "good.jsonl", "bad.jsonl"),
        ("rules", "suggest", "bad.jsonl"),
        ("compare", "bad.jsonl", "good.jsonl"),
        ("compare", "good.jsonl", "bad.jsonl"),
    ],
    ids=" ".join,
)


@pytest.fixture
def good(project, stand_in):
    stand_in("[ $s -gt 1 ] && wrong")
    results = [result(FmhaArgs(s), "mismatch" if s > 1 else "passed", kernel="k.exe") for s in (1, 2, 3)]
    return write_report(project.path / "good.jsonl", results).read_bytes()


@COMMANDS
def test_a_report_that_is_of_no_use_is_refused(project, command, good, args):
    for content, words in (
        (None, "can't be read"),
        (b"", "is empty"),
        (good[:9], "is empty"),
        (good[:60], "holds no case: it was cut short"),
        (good.replace(b'"schema": 1', b'"schema": 2'), "from a newer release"),
        (b"\x89PNG\r\n\x00\xff", "is not a report"),
        (b'{"results": []}\n', "is not a report"),
        (good.replace(b'"diagnosis": null', b'"diagnosis": {"lines": 1}'), "the line is damaged"),
    ):
        if content is not None:
            (project.path / "bad.jsonl").write_bytes(content)
        ran = command(*args)
        assert (ran.code, ran.out, ran.err.count("\n")) == (2, "", 1)
        assert "bad.jsonl" in ran.err
        assert words in ran.err
    assert not (project.path / "report.html").exists()


@COMMANDS
def test_a_report_that_was_cut_short_is_used_with_a_notice(project, command, good, args):
    (project.path / "bad.jsonl").write_bytes(good[:-100])
    ran = command(*args)
    assert ran.code != 2
    assert "line 4 was cut short" in ran.err
    assert "cut short after 2 cases" in ran.err


def test_a_run_that_was_cut_short_is_noticed_among_joined_reports(project, command, good):
    unfinished = b"".join(good.splitlines(keepends=True)[:-1])
    for first, noticed in ((good, False), (unfinished, True)):
        (project.path / "joined.jsonl").write_bytes(first + good + good)
        assert ("cut short" in command("report", "joined.jsonl").err) == noticed


def test_the_page_replaces_only_an_earlier_page(project, command, good):
    assert [command("report", "good.jsonl").code for _ in range(2)] == [0, 0]
    for target, words in (("good.jsonl", "is not a page"), ("rules", "is a folder"), ("k.exe/x", "can't be")):
        ran = command("report", "good.jsonl", "-o", target)
        assert (ran.code, words in ran.err) == (2, True)
    assert (project.path / "good.jsonl").read_bytes() == good
