"""A stopped run, a kernel that never loads, and a case of an absurd size all end with a clear message."""

import signal
import subprocess
import sys

import pytest

GOOD = """
def attention(q, k, v, scale):
    return ((q.double() @ k.double().mT * scale).softmax(-1) @ v.double()).to(q.dtype)
"""
THIRD_HANGS = """
echo $$ >> pids
[ $(wc -l < pids) -gt 2 ] && touch hung && exec sleep 600
echo 'Checks........: SUCCESS'
"""
HANGS_AT_IMPORT = "import time\nopen('hung', 'w').close()\ntime.sleep(600)"
CHECK = ["-m", "fmha_harness", "check", "--report=report.jsonl"]
PYTEST = ["-m", "pytest", "--fmha-report=report.jsonl"]


@pytest.mark.parametrize(
    ("command", "sent", "code", "cases"),
    [
        ([*CHECK, "./mine"], signal.SIGTERM, 143, 2),
        ([*CHECK, "./mine"], signal.SIGHUP, 129, 2),
        ([*CHECK, "slow.py:f"], signal.SIGTERM, 143, 0),
        (["program.py"], signal.SIGTERM, -signal.SIGTERM, 2),
        ([*PYTEST, "test_sweep.py"], signal.SIGTERM, 2, 2),
        ([*PYTEST, "test_check.py"], signal.SIGHUP, 2, 2),
        ([*PYTEST, "test_sweep.py", "--fmha-kernel=slow.py:f"], signal.SIGTERM, 2, 0),
        pytest.param([*PYTEST, "test_check.py", "-n1"], signal.SIGTERM, 2, 2, marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_a_verdict_and_a_closed_report(project, eventually, command, sent, code, cases):
    project.executable("mine", THIRD_HANGS)
    project.write("slow.py", HANGS_AT_IMPORT)
    for name, line in {
        "test_sweep.py": "test_it = Sweep(grid(batch=[1, 2, 3]), exe_path='mine')",
        "test_check.py": "def test_it(): assert check_kernel('./mine')",
        "program.py": "check_kernel('./mine', report='report.jsonl', verbose=True)",
    }.items():
        project.write(name, f"from fmha_harness import *\n{line}")
    with subprocess.Popen(
        [sys.executable, *command],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(sent, signal.SIG_DFL),  # nohup ignores one
    ) as run:
        assert eventually((project.path / "hung").exists)
        run.send_signal(sent)
        run.send_signal(sent)  # as `timeout` does
        said = run.communicate(timeout=60)[0]
    assert (run.returncode, "\nINCOMPLETE: " in f"\n{said}") == (code, True), said
    summary = project.lines()[-1]
    assert (summary["type"], summary["complete"], len(project.cases())) == ("summary", False, cases)


@pytest.mark.parametrize("options", [[], ["--isolate"]])
def test_the_timeout_covers_the_kernels_import(project, options):
    project.write("slow.py", HANGS_AT_IMPORT)
    run = project.cli("check", "slow.py:f", "--timeout", "1", *options, timeout=60)
    assert (run.returncode, "still being imported after 1 s" in run.stderr) == (2, True), run.stderr


def test_a_frameworks_import_is_not_charged_to_the_timeout(project):
    project.write("triton/__init__.py", "\n".join(f"import triton.part{n}" for n in range(6)))
    for n in range(6):
        project.write(f"triton/part{n}.py", "import time\ntime.sleep(0.5)")
    project.write("mine.py", f"import triton\n{GOOD}")
    run = project.cli("check", "mine.py:attention", "--timeout", "2", "--shard", "1/1000", "--no-shrink")
    assert "checked by the oracle" in run.stdout, run.stderr


@pytest.mark.parametrize(
    ("command", "flags", "limit"),
    [
        ("run", "-s 1000000000", "the limit is the device's memory"),
        ("run", "-b 1000000000 -min-s 1", "the limit is the device's memory"),
        ("run", "-b 1 -h 1 -d 8 -s 3000000", "the limit on this device is 100"),
        ("shrink", "-s 1000000000", "the limit is the device's memory"),
    ],
)
def test_an_absurd_size_is_refused_at_once(project, command, flags, limit):
    project.write("good.py", GOOD)
    run = project.cli(command, "good.py:attention", *flags.split(), timeout=60)
    assert (run.returncode, limit in run.stderr, len(run.stderr.splitlines())) == (2, True, 1), run.stderr


def test_a_sweep_skips_an_absurd_size_even_without_rules(project):
    project.write("good.py", GOOD)
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs(batch=10**9)])")
    result = project.pytest("test_it.py", "--disable-rules", "--fmha-kernel=good.py:attention", timeout=60)
    [case] = project.cases()
    assert (result.ret, case["outcome"], "too large" in case["message"]) == (1, "skipped", True)
