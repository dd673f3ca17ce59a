"""Stand-in executables, one for each way in which a launch can end."""

import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_harness.kernels.binaries.fmha_dialect import FmhaDialect
from fmha_harness.kernels.processes.capture import KEEP, Capture
from fmha_harness.kernels.processes.process import Completed

SUCCESS = r"printf 'Checks........: \033[0;32mSUCCESS\033[0m\n'"
FAILED = r"printf 'Checks........: \033[0;31mFAILED\033[0m\n'"
FLOOD = "yes 'chatter chatter chatter' | head -c 500000000"
HANG = "setsid sleep 600 & echo $! > child.pid; echo $$ > parent.pid; wait"
STAND_INS = {
    "verbose": (
        f"echo 'Tested........: 9'; echo 'Failed........: 0'; echo 'Infs..........: 0'; {SUCCESS}",
        "passed",
    ),
    "terse": (f"{SUCCESS}; echo 'Elapsed ......: 12.5 us (infx), 1.36 Tflop/s, 10.62 GB/s'", "passed"),
    "not_utf8": (rf"printf '\377\376\000\n'; {SUCCESS}", "passed"),
    "gigabyte": (f"{FLOOD}; echo; {SUCCESS}; {FLOOD} >&2", "passed"),
    "infs_in_a_flood": (f"seq 99999; echo 'Infs..........: 2'; seq 99999; {SUCCESS}", "mismatch"),
    "leaves_a_child": (f"sleep 600 & echo $! > orphan.pid; {SUCCESS}", "passed"),
    "leaves_a_daemon": (
        "env -i setsid -f sh -c 'echo $$ > daemon.pid; exec sleep 600' > /dev/null 2>&1\n"
        f"until [ -s daemon.pid ]; do sleep 0.01; done; {SUCCESS}",
        "passed",
    ),
    "reads_stdin": (f"cat; {SUCCESS}", "passed"),
    "unchecked": ("echo 'Checks........: DISABLED'", "unverified"),
    "wrong": (f"echo 'Invalid result for ni=3'; {FAILED}; exit 1", "mismatch"),
    "infs": (f"echo 'Infs..........: 3'; {SUCCESS}", "mismatch"),
    "silent": ("true", "no_verdict"),
    "nothing_tested": (f"echo 'Tested........: 0'; {SUCCESS}", "no_verdict"),
    "failed_elements": (f"echo 'Failed........: 7'; {SUCCESS}", "no_verdict"),
    "success_exit_1": (f"{SUCCESS}; exit 1", "no_verdict"),
    "failed_exit_0": (FAILED, "no_verdict"),
    "two_verdicts": (f"{FAILED}; {SUCCESS}", "no_verdict"),
    "segfault": (f"{SUCCESS}; kill -SEGV $$", "crash"),
    "exit_1": ("exit 1", "crash"),
    "cuda_error": ("echo 'CUDA error (a.cu:1): an illegal memory access' >&2; exit 1", "crash"),
    "no_memory": ("echo 'CUDA error (a.cu:1): out of memory' >&2; exit 1", "oom"),
    "no_kernel": (
        "echo 'Assertion `false && \"Unsupported config.\"` failed' >&2; kill -ABRT $$",
        "unsupported",
    ),
    "unknown_flag": ("echo 'Unrecognized option: -x. Aborting!' >&2; exit 255", "unsupported"),
}


def sweep_of(project, name, script):
    project.executable(f"{name}.sh", script)
    return f"test_{name} = Sweep([FmhaArgs()], exe_path='{name}.sh')\n"


def write_sweeps(project, scripts):
    sweeps = "".join(sweep_of(project, name, script) for name, script in scripts.items())
    project.write("test_it.py", f"from fmha_harness import *\n{sweeps}")


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.slow
def test_each_stand_in_gets_its_outcome(project, workers, eventually, is_gone):
    write_sweeps(project, {name: script for name, (script, _) in STAND_INS.items()})
    result = project.pytest("test_it.py", "-n", workers, "--junitxml=junit.xml")
    assert project.outcomes() == {f"test_{name}": outcome for name, (_, outcome) in STAND_INS.items()}
    assert result.parseoutcomes() == {"passed": 7, "failed": 15, "unverified": 1}
    assert (project.path / "report.jsonl").stat().st_size < 1 << 20
    terse = next(case for case in project.cases() if "terse" in case["test"])
    assert terse["metrics"] == {"time_us": 12.5, "tflops": 1.36, "gb_per_s": 10.62}
    for left in ("orphan.pid", "daemon.pid"):
        assert eventually(lambda left=left: is_gone((project.path / left).read_text()))


def test_a_failure_shows_the_reproducer_and_the_binarys_lines_but_no_traceback(project):
    project.executable("bin/fmha.exe", STAND_INS["wrong"][0])
    result = project.pytest("-m", "debug", "-k", "test_default")
    result.stdout.fnmatch_lines(
        [
            "mismatch: *",
            "reproduce: bin/fmha.exe -fp16 -s 256 -d 64 *",
            "  | Invalid result for ni=3",
            "*FAILED",
        ]
    )
    result.stdout.no_fnmatch_line("*fmha_harness/*.py*")


def test_a_binary_that_refuses_the_data_flags_leaves_a_long_case_unverified(project):
    project.executable(
        "bin/fmha.exe", f'case "$*" in *-range-v*) {STAND_INS["unknown_flag"][0]};; esac; {SUCCESS}'
    )
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(seq_len=[128, 8192]))")
    project.pytest("test_it.py")
    assert [case["outcome"] for case in project.cases()] == ["passed", "unverified"]


def test_a_timeout_kills_the_whole_group(project, eventually, is_gone):
    write_sweeps(project, {"hang": f"trap '' TERM; echo started; {HANG}"})
    assert project.pytest("test_it.py", "--fmha-timeout=2").ret == 1
    [case] = project.cases()
    assert (case["outcome"], case["output"]) == ("timeout", "started")
    assert eventually(lambda: is_gone((project.path / "child.pid").read_text()))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda sent: sent.name)
def test_no_launch_outlives_an_interrupted_run_and_the_report_keeps_what_it_had(
    project, sent, eventually, is_gone
):
    write_sweeps(project, {"first": SUCCESS, "hang": HANG})
    run = subprocess.Popen(
        [sys.executable, "-m", "pytest", "test_it.py", "--fmha-report=report.jsonl"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    pids = [project.path / "child.pid", project.path / "parent.pid"]
    assert eventually(lambda: pids[1].exists() and pids[1].read_text())
    os.kill(run.pid, sent)
    assert run.wait(60) != 0
    assert eventually(lambda: all(is_gone(pid.read_text()) for pid in pids))
    assert project.outcomes() == {"test_first": "passed"}


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.parametrize(
    ("content", "mode", "fix"),
    [(None, 0, "fmha-harness build"), ("#!/bin/sh\n", 0o644, "chmod +x"), ("garbage", 0o755, "#! line")],
)
@pytest.mark.slow
def test_a_binary_that_cannot_start_stops_the_run_once(project, content, mode, fix, workers):
    if content:
        project.write("bin/fmha.exe", content).chmod(mode)
    project.write(
        "test_it.py",
        """
        import pytest
        from fmha_harness import *

        @pytest.mark.xfail
        @pytest.mark.parametrize("fmha_arg", grid(seq_len=list(range(1, 60))))
        def test_it(fmha_arg):
            fmha_harness("bin/fmha.exe", fmha_arg, [XFail("broken", outcome="crash")])
        """,
    )
    result = project.pytest("test_it.py", "-n", workers, "-rN")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    assert result.stdout.str().count(fix) == 1
    assert result.parseoutcomes()["failed"] == 1
    assert project.cases() == []


def test_a_missing_kernel_named_by_option_is_a_usage_error(project):
    result = project.pytest("-m", "debug", "--fmha-kernel", "no/such.exe")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: *no/such.exe does not exist*"])


def test_text_from_a_rule_reaches_the_binary_as_one_word_and_the_reproducer_repeats_it(project):
    project.executable("my kernel", "printf '%s\\n' \"$@\" > args; exit 1")
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        note = lambda case: ["-note", "a; touch $(pwd)/pwned"]
        test_it = Sweep([FmhaArgs()], rules=[note], exe_path="my kernel")
        """,
    )
    result = project.pytest("test_it.py")
    launched = (project.path / "args").read_text()
    assert "-note\na; touch $(pwd)/pwned\n" in launched
    (project.path / "args").unlink()
    line = next(line for line in result.outlines if line.startswith("reproduce: "))
    subprocess.run(line.removeprefix("reproduce: "), shell=True)
    assert (project.path / "args").read_text() == launched
    assert not (project.path / "pwned").exists()


def test_fmhca_times_are_read_in_both_forms():
    def metrics(line):
        return FmhaDialect().read(Completed(0, f"Checks........: SUCCESS\n{line}\n", "")).metrics

    assert metrics("Elapsed ......: 0.5 (3.2x)") == {"total_time_us": 500}
    assert metrics("Fused time ...: 0.25ms") == {"time_us": 250}


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.integers(0, 5 * KEEP) | st.integers(KEEP - 30, KEEP), st.integers(0, 5 * KEEP), st.integers(500, 70000)
)
def test_a_report_line_survives_wherever_it_falls_in_a_flood(before, after, chunk):
    data = b"x" * before + b"\nInfs..........: 12\n" + b"y\n" * after
    capture = Capture(FmhaDialect.keywords)
    for start in range(0, len(data), chunk):
        capture.feed(data[start : start + chunk])
    assert "Infs..........: 12" in capture.text().splitlines()
    assert len(capture.text()) < 5 * KEEP


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.integers(-64, 255),
    st.lists(
        st.sampled_from(["Checks........: ", "SUCCESS", "Infs...: ", "Margin.: ", "1e999", "\n"]) | st.text()
    ),
)
def test_nothing_passes_without_exit_0_and_a_verdict(code, pieces):
    text = "".join(pieces)
    reading = FmhaDialect().read(Completed(code, text, ""))
    assert reading.outcome != "passed" or (code == 0 and "SUCCESS" in text)
