"""A check ends with its distinct faults, and saves them for the next one."""

import json
import subprocess
from xml.etree import ElementTree

import pytest

pytest.importorskip("torch")

KERNEL = """
    import torch
    from fmha_harness import kernel

    @kernel(precisions="bf16", head_dims=[16], key_lens=range(1, 200), query_lens=range(1, 200))
    def attention(q, k, v, scale, causal=False):
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
        scores = q.float() @ k.mT * scale
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(k.shape[2] - q.shape[2] + 1)
        return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype)
"""
WIDE_MASK = ("+ 1)", "+ 2)")
CYCLED = ("repeat_interleave(q.shape[1] // k.shape[1], 1)", "repeat(1, q.shape[1] // k.shape[1], 1, 1)")


def write(project, *faults):
    source = KERNEL
    for right, wrong in faults:
        source = source.replace(right, wrong)
    project.write("my.py", source)


def findings(project):
    return [line for line in project.lines() if line["type"] == "finding"]


@pytest.mark.slow
def test_two_faults_are_two_findings_in_the_output_the_junit_file_and_the_page(project):
    write(project, WIDE_MASK, CYCLED)
    run = project.cli("check", "my.py:attention", "--report=report.jsonl", "--junit=found.xml")
    found = {finding["condition"]: finding for finding in findings(project)}
    assert (run.returncode, sorted(found)) == (1, ["only with causal", "only with grouped heads"])
    assert "row 0 also sees key 1" in found["only with causal"]["cause"]
    assert "KV heads are cycled" in found["only with grouped heads"]["cause"]
    failed = [case["id"] for case in project.cases() if case["outcome"] == "mismatch"]
    assert sorted(member for finding in found.values() for member in finding["members"]) == sorted(failed)
    assert run.stdout.index("mismatch: ") < run.stdout.index("1. wrong")
    assert len(run.stdout.splitlines()) < 30
    for command in (line.partition("rerun: ")[2] for line in run.stdout.splitlines() if "rerun: " in line):
        assert subprocess.run(command, shell=True, cwd=project.path, capture_output=True).returncode == 1

    titles = [f"{finding['severity']}: {finding['title']}" for finding in found.values()]
    tests = ElementTree.parse(project.path / "found.xml").iter("testcase")
    assert [test.get("name") for test in tests if test.find("failure") is not None] == titles
    summary = project.cli("report", "report.jsonl").stdout
    assert [line.partition(": ")[2].partition(" (")[0] for line in summary.splitlines()[:-1]] == [
        finding["title"] for finding in found.values()
    ]


@pytest.mark.slow
def test_a_saved_failure_is_tried_first_and_stays_after_its_fix(project):
    write(project, WIDE_MASK)
    assert project.cli("check", "my.py:attention", "-x").returncode == 1
    [file] = (project.path / ".fmha").iterdir()
    saved = file.read_text()
    again = project.cli("check", "my.py:attention", "-x", "--no-shrink").stdout
    assert again.index("still fails: wrong output with causal") < again.index("tier:")
    write(project)
    mended = project.cli("check", "my.py:attention", "--report=report.jsonl")
    assert (mended.returncode, "fixed: 1 earlier failure passed" in mended.stdout) == (0, True)
    assert project.cases()[0]["argv"][-len(flags := json.loads(saved)["failures"][0]["flags"]) :] == flags
    assert len(mended.stdout.splitlines()) <= 12
    assert file.read_text() == saved


def test_a_saved_file_opens_as_an_editor_leaves_it_or_is_named_in_an_error(project):
    project.executable("mine", "echo 'Checks........: FAILED'; exit 1")
    project.cli("check", "./mine", "-x")
    [file] = (project.path / ".fmha").iterdir()
    saved = file.read_text()
    file.write_bytes(saved.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "still fails" in project.cli("check", "./mine", "-x").stdout
    for damaged in (saved[:-9], f"<<<<<<< HEAD\n{saved}", saved.replace('"-s"', '"--exec"'), "[" * 10**5):
        file.write_text(damaged)
        run = project.cli("check", "./mine", "-x")
        assert (run.returncode, file.name in run.stderr, file.read_text()) == (2, True, damaged)


@pytest.mark.slow
def test_max_time_stops_the_search_and_the_verdict_says_how_far_it_got(project):
    write(project, ("        scores = q", "        __import__('time').sleep(0.05)\n        scores = q"))
    verdict = project.cli("check", "my.py:attention", "--max-time=2").stdout.splitlines()[-1]
    assert "--max-time stopped it after" in verdict


@pytest.mark.slow
def test_an_input_without_a_check_is_unguarded_and_its_declaration_settles_it(project):
    only_square = (
        "        scores = q",
        "        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]\n        scores = q",
    )
    write(project, only_square, ("scale, causal=False)", "scale)"), ("if causal", "if False"))
    project.cli("check", "my.py:attention", "--report=report.jsonl")
    [finding] = findings(project)
    assert (finding["severity"], finding["declaration"]) == ("unguarded", "@kernel(equal_lengths=True)")
    write(project, only_square, ("@kernel(", "@kernel(equal_lengths=True, "))
    assert project.cli("check", "my.py:attention").returncode == 0
