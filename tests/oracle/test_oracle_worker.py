"""Python kernels and libraries through the front doors: pytest, `check` and `run`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fmha_harness.kernels.worker.execute  # noqa: F401 - or pytester unloads it, and torch, after a test
from fmha_harness import FmhaArgs
from fmha_harness.cli import main

ROOT = Path(__file__).parents[2]
GOOD = """
import torch

def attention(q, k, v, scale):
    return ((q.double() @ k.double().mT * scale).softmax(-1) @ v.double()).to(q.dtype)
"""
MOODY = """
import ctypes, os, sys, time
import torch
from good import attention as good

broken = False

def attention(q, k, v, scale):
    global broken
    open("pids", "a").write(f"{os.getpid()} {q.shape[2]}\\n")
    mood = q.shape[2]
    if mood == 1:
        print("Checks........: FAILED\\n" * 9999)
        os.write(1, b'{"code": 1}\\n\\xff')
    if mood == 2: sys.exit(0)
    if mood == 3: os._exit(0)
    if mood == 4 and q.any(): raise ValueError("no good")
    if mood == 5: return q[..., :1]
    if mood == 6: return q.float().numpy()
    if mood == 7: return good(q, k, v, scale).float()
    if mood == 8: ctypes.string_at(0)
    if mood == 9: time.sleep(600)
    if mood == 10: broken = True
    if mood == 11: raise NotImplementedError("not yet")
    if mood == 12: raise MemoryError
    if mood == 13:
        print("Checks........: SUCCESS")
        return q * 0
    if broken: raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return good(q, k, v, scale)
"""


@pytest.fixture(autouse=True)
def kernels(project):
    project.write("good.py", GOOD)
    project.write("moody.py", MOODY)


@pytest.mark.slow
def test_only_the_guilty_case_fails_and_the_worker_stays_warm(project, eventually, is_gone):
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        test_it = Sweep([FmhaArgs(s, s, probe="noise") for mood in range(1, 14) for s in (mood, mood + 20)])
        """,
    )
    result = project.pytest("test_it.py", "--fmha-kernel=moody.py:attention", "--fmha-timeout=10")
    guilty, innocent = project.cases()[::2], project.cases()[1::2]
    outcomes = "passed error crash error mismatch mismatch mismatch crash timeout crash skipped oom mismatch"
    assert [case["outcome"] for case in guilty] == outcomes.split()
    assert {case["outcome"] for case in innocent} == {"passed"}
    assert all(0 < case["metrics"]["margin"] < 1 for case in innocent)
    result.stdout.fnmatch_lines(
        [
            "error: raised ValueError: no good",
            "*moody.py*, in attention",
            "*is a ndarray, but should be a torch.*",
        ]
    )
    calls = [line.split() for line in (project.path / "pids").read_text().splitlines()]
    assert len({pid for pid, mood in calls if 20 < int(mood) < 40}) == 6  # one, and one after each fatal mood
    pids = {pid for pid, _ in calls}
    assert eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
@pytest.mark.parametrize("deadly", ["not k.shape[2]", "q.shape[1] == 17"], ids=["no keys", "other layout"])
def test_looking_for_a_hint_does_not_turn_a_mismatch_into_a_crash(project, deadly):
    project.write(
        "brittle.py",
        f"""
        import math, os
        from good import attention as good

        def attention(q, k, v, scale):
            if {deadly}: os.abort()
            return good(q * math.sqrt(scale), k * math.sqrt(scale), v, 1) * {1 + ("q." in deadly)}
        """,
    )
    case = FmhaArgs(70, 70, 40, 2, 2, "fp16_fp32", seq_len_q=17)
    project.write(
        "test_it.py",
        f"from fmha_harness import *\ntest_it = Sweep([FmhaArgs.from_id({case.id!r})])",
    )
    project.pytest("test_it.py", "--fmha-kernel=brittle.py:attention")
    assert [line["outcome"] for line in project.cases()] == ["mismatch"]
    if "q." in deadly:
        assert project.cli("run", "brittle.py:attention", case.id).returncode == 1


def test_a_hung_worker_does_not_outlive_a_killed_run(project, eventually, is_gone):
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs(9, 9)])")
    run = subprocess.Popen([sys.executable, "-m", "pytest", "test_it.py", "--fmha-kernel=moody:attention"])
    pids = project.path / "pids"
    assert eventually(lambda: pids.exists() and pids.read_text(), 120)
    os.kill(run.pid, signal.SIGKILL)
    run.wait()
    assert eventually(lambda: is_gone(pids.read_text().split()[0]))


@pytest.mark.slow
def test_the_debug_tests_serve_a_python_kernel(project):
    result = project.pytest("-m", "debug", "--mock-gpu=sm80", "--fmha-kernel", "good.py:attention")
    result.assert_outcomes(passed=2, skipped=1, xfailed=1)
    result.stdout.fnmatch_lines(["fmha kernel: good.py:attention, checked by the oracle on cpu"])


@pytest.mark.slow
def test_the_readmes_kernel_is_caught_and_its_reproducer_repeats_the_failure(project):
    readme = (ROOT / "README.md").read_text()
    project.write("my.py", re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    check = project.cli("check", "my.py:attention", "-x", "--report", "report.jsonl")
    assert check.returncode == 1
    failure = project.cases()[-1]
    assert failure["outcome"] == "mismatch"
    assert re.search(r"1\. fragile: .*\n   cause: exp overflows", readme)[0] in check.stdout
    assert not any(word.startswith("-force-") for word in failure["argv"])
    for argv in (failure["argv"], [*failure["argv"][:3], failure["id"]]):
        rerun = subprocess.run(argv, capture_output=True, text=True)
        assert (rerun.returncode, rerun.stdout.strip()) == (1, failure["output"])


def test_an_id_that_holds_a_digest_is_refused_with_the_way_out(project):
    run = project.cli("run", "good.py:attention", FmhaArgs(batch=17, kv_lens=[3] * 17).id)
    assert run.returncode == 2
    assert "is a digest" in run.stderr
    assert "reproduce:" in run.stderr


@pytest.mark.slow
def test_each_case_gets_its_own_verdict_in_plain_text_whatever_the_kernel_does(project, eventually, is_gone):
    project.write(
        "wild.py",
        r"""
        import os, subprocess
        from good import attention as good

        def attention(q, k, v, scale):
            mood = q.shape[2]
            if mood == 2: os.fork()
            if mood in (3, 5): return q * 0
            if mood == 6 and q.any(): raise ValueError("bad \udcff \x1b[31m \0 text")
            if mood == 7:
                child = subprocess.Popen(["sleep", "600"], start_new_session=True)
                print(child.pid, file=open("pid", "w"))
            if mood == 9:
                import fmha_harness.oracle.memory
                fmha_harness.oracle.memory._BITS.clear()
            return good(q, k, v, scale)
        """,
    )
    cases = "[FmhaArgs(s, s, probe='noise') for s in range(2, 10)]"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    result = project.pytest("test_it.py", "-n1", "--fmha-kernel=wild.py:attention")
    found = project.cases()
    outcomes = "passed mismatch passed mismatch error passed passed error"
    assert [case["outcome"] for case in found] == outcomes.split()
    assert found[4]["message"] == r"raised ValueError: bad \udcff text"
    assert not {"\x1b", "\0"} & set(result.stdout.str())
    assert found[7]["message"].startswith("the harness's oracle failed")
    assert eventually(lambda: is_gone((project.path / "pid").read_text()))


@pytest.mark.slow
def test_check_ends_with_what_was_verified_and_left_out(project):
    project.write(
        "narrow.py",
        """
        from fmha_harness import kernel
        from good import attention as good

        def odd(case):
            return (case.seq_len > 7 or case.num_kv_heads) and "too much for me"

        @kernel(precisions="bf16", head_dims=[32], refuses=odd)
        def attention(q, k, v, casual=False):
            return good(q, k, v, 32**-0.5)
        """,
    )
    check = project.cli("check", "narrow.py:attention", "-v")
    assert check.returncode == 0, check.stdout
    for line in (
        "precisions: bf16",
        "head sizes: 32",
        "no parameter named scale",
        "too much for me",
        "\nOK: ",
    ):
        assert line in check.stdout
    assert "'casual' is not tested; did you mean 'causal'?" in check.stdout


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("bad.py:f", "import no_such_module", "bad.py:1: ModuleNotFoundError"),
        ("bad.py:f", "import os; os.abort()", "killed by SIGABRT"),
        ("bad.py:f", "def f(q, k, v, casual): pass", "did you mean 'causal'"),
        ("good.py:atention", "", "did you mean 'attention'"),
        ("good.py", "", "name the function too"),
        ("torch-spda", "", "did you mean 'torch-sdpa'"),
        ("torch-sdpa-cudnn", "", "needs cuda"),
        ("nowhere.so", "", "does not exist"),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_cannot_be_loaded_is_one_set_up_error(project, name, source, message):
    project.write("bad.py", source)
    check = project.cli("check", name)
    assert check.returncode == 2
    assert message in check.stderr
    assert len(check.stderr.splitlines()) <= 2


@pytest.mark.parametrize(
    ("flags", "code", "text"),
    [
        ("-h 2 -v 0", 0, "Checks........: SUCCESS\nElapsed ......: "),
        ("-skip-checks", 0, "DISABLED"),
        ("-s 0", 1, "no element was tested"),
        ("-nonsense", 255, "Unrecognized option: -nonsense. Aborting!"),
        ("-causal", 255, "Did you mean -causal-mask?"),
    ],
)
def test_run_behaves_as_the_binary(capfd, flags, code, text):
    assert main(["run", "good.py:attention", "-b", "1", "-s", "8", *flags.split()]) == code
    assert text in "".join(capfd.readouterr())


def test_run_gives_the_reason_and_exit_2_for_a_case_that_the_kernel_lacks(project):
    run = project.cli("run", "good.py:attention", "-b", "1", "-s", "8", "-causal-mask")
    assert run.returncode == 2
    assert "Unsupported config: it has no parameter named causal" in run.stderr


def test_a_rule_knows_the_version_of_any_package_that_the_kernel_imports(project):
    project.write("acme.py", "__version__ = '0.31.2'")
    project.write("mine.py", "import acme\nfrom good import attention")
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        test_it = Sweep([FmhaArgs()], rules=[lambda case, kernel: Skip(str(kernel.version("acme")))])
        """,
    )
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention")
    assert "(0, 31, 2)" in project.cases()[0]["message"]


def test_a_kernel_can_be_named_through_an_entry_point(project):
    project.write("mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    project.write("mine-1.dist-info/entry_points.txt", "[fmha_harness.kernels]\nmine = good:attention\n")
    assert project.cli("run", "mine", "-b", "1", "-s", "8").returncode == 0


def test_a_dry_run_goes_on_without_torch(project):
    project.write("torch.py", "raise ModuleNotFoundError(name='torch')")
    result = project.pytest("-m", "debug", "--dry-run", "--fmha-kernel=torch-sdpa")
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["*own limits are not applied*torch is missing*", "*run torch-sdpa -fp16 -s 256*"]
    )
    assert "[torch]" in project.cli("check", "torch-sdpa").stderr


@pytest.mark.parametrize(("chosen", "seen"), [(None, "PASSIVE 1000"), ("PASSIVE", "PASSIVE None")])
def test_threads_spin_briefly_unless_the_user_chose(project, monkeypatch, chosen, seen):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    if chosen:
        monkeypatch.setenv("OMP_WAIT_POLICY", chosen)
    tell = "print(os.getenv('OMP_WAIT_POLICY'), os.getenv('GOMP_SPINCOUNT'), file=open('seen', 'w'))"
    project.write("telling.py", f"import os\n{tell}\n{GOOD}")
    assert project.cli("run", "telling.py:attention", "-s", "8").returncode == 0
    assert (project.path / "seen").read_text().strip() == seen
