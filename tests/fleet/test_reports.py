"""A report tells the whole truth about its run, and no other run takes it away."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

WAITS = """
case "$*" in *"-b 2 "*) touch waiting; while [ -e hold ]; do sleep 0.05; done;; esac
echo 'Checks........: SUCCESS'
"""
CASE = {"schema": 1, "type": "case", "id": "x", "outcome": "passed", "argv": ["x"], "kernel": "k"}
CASE |= {"device": "cpu", "rules": [], "seconds": 0.5, "metrics": {}, "launch_key": "key"}
LINE = json.dumps(CASE) + "\n"
PROPERTY = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(autouse=True)
def sweep(project):
    project.executable("bin/fmha.exe", WAITS)
    project.write("it/test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(batch=[1, 2, 3, 4]))")


@pytest.mark.slow
def test_a_run_that_selects_nothing_keeps_the_finished_report(project):
    project.pytest("it").assert_outcomes(passed=4)
    finished = project.lines()
    for mistake in (["it", "-m", "smok", "--fmha-shard=1/2"], ["ti"], ["it/test_it.py::test_ti", "-n1"]):
        assert project.pytest(*mistake).ret != 0
        assert project.lines() == finished


def test_a_second_run_on_the_same_report_is_refused_and_the_first_loses_nothing(
    project, quick_cli, eventually
):
    project.pytest("it", "--fmha-report=other.jsonl", "-k", "b1")
    hold = project.write("hold", "")
    (project.path / "link.jsonl").symlink_to("report.jsonl")
    command = [sys.executable, "-m", "pytest", "it", "--fmha-report=report.jsonl"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        try:
            assert eventually((project.path / "waiting").exists)
            second = project.pytest("it", "-k", "b1", "--fmha-report=link.jsonl")
            merge = quick_cli("merge", "other.jsonl", "-o", "report.jsonl")
        finally:
            hold.unlink()
    assert (first.returncode, second.ret, merge.returncode) == (0, pytest.ExitCode.USAGE_ERROR, 2)
    assert "another run is writing the report" in second.stderr.str()
    assert (len(project.cases()), project.lines()[-1]["complete"]) == (4, True)


def test_a_file_that_fails_to_import_is_one_error_in_the_report_and_in_the_merge(project, quick_cli):
    project.write("it/test_broken.py", "import no_such_module")
    for number, manner in ((1, "-n1"), (2, "--continue-on-collection-errors")):
        run = project.pytest("it", manner, f"--fmha-shard={number}/2", f"--fmha-report={number}.jsonl")
        assert run.ret == 1
    assert quick_cli("merge", "1.jsonl", "2.jsonl", "-o", "report.jsonl").returncode == 1
    [error] = [case for case in project.cases() if case["outcome"] == "error"]
    assert "it/test_broken.py can't be collected: ModuleNotFoundError" in error["message"]
    assert project.lines()[-1]["outcomes"] == {"passed": 4, "error": 1}
    assert "5 cases, 1 failed" in quick_cli("report", "report.jsonl").stdout
    project.pytest("it")
    assert "no_such_module" in quick_cli("merge", "report.jsonl").stderr


def test_one_shard_is_not_the_whole_and_two_builds_are_not_one(project, quick_cli):
    def shard(number):
        assert project.pytest("it", f"--fmha-shard={number}/2", f"--fmha-report={number}.jsonl").ret == 0

    shard(1)
    assert "no report is given for shard 2/2" in quick_cli("report", "1.jsonl").stdout
    assert "no report is given for shard 2/2" in (project.path / "report.html").read_text()
    project.executable("bin/fmha.exe", WAITS + "# rebuilt")
    shard(2)
    merge, both = quick_cli("merge", "1.jsonl", "2.jsonl"), quick_cli("report", "1.jsonl", "2.jsonl")
    assert (merge.returncode, "different builds of bin/fmha.exe" in merge.stderr) == (2, True)
    assert ("2 different builds" in both.stderr, "no report is given" in both.stdout) == (True, False)
    project.executable("bin/fmha.exe", WAITS)  # a new date, but the first build
    shard(2)
    assert quick_cli("merge", "1.jsonl", "2.jsonl").returncode == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (LINE[:5], "is empty"),
        ("some text", "is not a report"),
        ('{"name": 1}\n', "is not a report"),
        (LINE.replace('"schema": 1', '"schema": 2'), "r:1: schema 2 is from a newer release"),
        (LINE + LINE[:30] + "\n" + LINE, "r:2: this line is damaged"),
        (LINE.replace("passed", "great"), "r:1: Invalid enum value 'great'"),
    ],
    ids=["empty", "torn", "text", "json", "newer", "damaged", "outcome"],
)
def test_a_file_that_is_no_sound_report_gets_its_own_message(project, quick_cli, content, message):
    (project.path / "r").write_text(content)
    run = quick_cli("merge", "r")
    assert (run.returncode, message in run.stderr, len(run.stderr.splitlines())) == (2, True, 1)


def test_a_report_cut_anywhere_keeps_its_whole_lines(project, quick_cli):
    @PROPERTY
    @given(st.integers(len(LINE), 3 * len(LINE)))
    def check(size):
        (project.path / "r").write_text((3 * LINE)[:size])
        run = quick_cli("report", "r")
        assert f"Wrote report.html: {(size + 1) // len(LINE)} case" in run.stdout
        assert ("is dropped" in run.stderr) == ((size + 1) % len(LINE) > 1)

    check()


def test_a_field_of_the_wrong_shape_is_refused(project, quick_cli):
    @PROPERTY
    @given(
        st.sampled_from(sorted(CASE.keys() - {"type"})), st.sampled_from([[[]], [{}], {"a": []}, [1], True])
    )
    def check(field, value):
        (project.path / "r").write_text(LINE + json.dumps(CASE | {field: value}) + "\n")
        assert quick_cli("merge", "r").stderr.startswith("fmha-harness: r:2: ")

    check()
