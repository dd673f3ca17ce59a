"""The Python front door: `check_kernel`, a function given to a test or a sweep, and `init --kernel`."""

import os
import threading
from pathlib import Path

import pytest

from fmha_harness import HarnessError, check_kernel, kernel

KERNEL = """
from fmha_harness import kernel

@kernel(precisions="fp32", head_dims=[16], refuses=lambda case: case.seq_len > 130 and "too long")
def attention(q, k, v, scale):
    groups = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    return (scale * q @ k.mT).softmax(-1) @ v
"""


def test_a_closure_that_crashes_is_a_result_and_not_the_end_of_its_caller(project):
    most = 5

    @kernel(precisions="fp32", head_dims=[16])
    def attention(q, k, v, scale):
        if k.shape[2] > most:
            os._exit(3)
        return (scale * q @ k.mT).softmax(-1) @ v

    result = check_kernel(attention, exitfirst=True, no_shrink=True)
    [failure] = result.failures
    assert (result.ok, bool(result), result.counts[failure.outcome]) == (False, False, 1)
    assert failure.outcome == "crash"
    assert str(result).splitlines()[-1].startswith("FAILED: ")
    assert failure.id in repr(result)


@pytest.mark.slow
def test_a_kernel_that_takes_only_one_key_has_shown_nothing(project):
    def copies_v(q, k, v):
        values = v.sum(2, keepdim=True).repeat_interleave(q.shape[1] // v.shape[1], 1)
        return values.expand(-1, -1, q.shape[2], -1).clone()

    declare = kernel(precisions="fp32", head_dims=[16], refuses=lambda case: case.seq_len > 1 and "too long")
    result = check_kernel(declare(copies_v), jobs=2)
    assert (result.ok, result.failures, result.counts["passed"] > 0) == (False, [], True)
    assert "little was verified" in result.verdict


@pytest.mark.slow
def test_a_tier_is_a_sweep_fitted_to_the_kernel(project):
    project.write("my.py", KERNEL)
    project.write(
        "test_it.py",
        """
        from fmha_harness import Skip, Sweep, Tier

        def short(case):
            return Skip("kept short") if case.seq_len > 8 else None

        test_it = Sweep(Tier("smoke"), exe_path="my.py:attention", rules=[short])
        """,
    )
    assert project.pytest("test_it.py").ret == 0
    passed = [case["id"] for case in project.cases() if case["outcome"] == "passed"]
    assert passed
    assert all(name.startswith("fp32-") and "-d16-" in name for name in passed)
    assert project.lines()[-1]["stopped_by"]["short"] > 0


def test_wrong_usage_raises_before_any_launch(project):
    lock = threading.Lock()
    with pytest.raises(HarnessError, match="did you mean 'mock_gpu'"):
        check_kernel("./mine", mockgpu="A100")
    with pytest.raises(HarnessError, match=r"timeout: .* above 0"):
        check_kernel("./mine", timeout=-1)
    with pytest.raises(HarnessError, match="put the kernel in a file"):
        check_kernel(lambda q, k, v: lock and v)


@pytest.mark.slow
def test_a_test_may_give_a_function_whose_words_are_not_utf8(project):
    project.write(
        "test_it.py",
        KERNEL
        + r"""
import pytest
from fmha_harness import FmhaArgs, fmha_harness

def moody(q, k, v, scale):
    if k.shape[2] == 9:
        raise ValueError(b"bad \xff \x1b]0;title\x07 \x00".decode(errors="surrogateescape"))
    return attention(q, k, v, scale * (1 + (k.shape[2] == 8)))

kernel(precisions="fp32", head_dims=[16])(moody)

@pytest.mark.parametrize("s, d", [(7, 16), (8, 16), (9, 16), (7, 32)])
def test_it(s, d):
    fmha_harness(moody, FmhaArgs(seq_len=s, head_dim=d, precision="fp32"))
""",
    )
    result = project.pytest("test_it.py", "-n1", "--import-mode=importlib")
    assert result.ret == 1
    assert [case["outcome"] for case in project.cases()] == ["passed", "mismatch", "error", "skipped"]
    assert "ValueError: bad" in result.stdout.str()
    assert not {"\x1b", "\x00", "\x07"} & set(result.stdout.str())


@pytest.mark.slow
def test_init_gives_a_python_kernel_a_test_that_runs(project, tmp_path, monkeypatch):
    project.path = tmp_path  # somebody's own repository, with no project of ours
    project.write("my kernels/it's.py", KERNEL)
    project.write("conftest.py", "# theirs")
    for name in ("absent.py:attention", "bin/fmha.exe"):
        assert project.cli("init", "--kernel", name).returncode == 2
    assert project.cli("init", "--kernel", "my kernels/it's.py:attention").returncode == 0
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 2 + 5
    project.write(
        "tests/test_sweep.py",
        """
        from fmha_harness import FmhaArgs, Sweep
        cases = [FmhaArgs(s, s, 16, precision="fp32") for s in (2, 3)]
        test_two = Sweep(cases, exe_path="my kernels/it's.py:attention")
        """,
    )
    monkeypatch.chdir(tmp_path / "tests")
    project.pytester.runpytest_subprocess("test_sweep.py").assert_outcomes(passed=2)
    monkeypatch.chdir(tmp_path)
    options = ("--fmha-report", "report.jsonl", "--fmha-resume", "report.jsonl")
    for workers, is_resumed in (("-n1", False), ("-n0", True)):
        project.pytester.runpytest_subprocess(*options, workers).assert_outcomes(passed=3)
        passed = [case for case in project.cases() if case["outcome"] == "passed"]
        assert (
            sum(case["test"].endswith("::test_attention_kernel") for case in passed) == len(passed) - 2 > 20
        )
        assert {case["resumed"] for case in passed} == {is_resumed}
        assert project.lines()[-1]["outcomes"]["passed"] == len(passed)


def test_a_sweep_outside_any_project_is_never_passed_over(pytester):
    pytester.makepyfile(test_it="from fmha_harness import *\ntest_it = Sweep([FmhaArgs()])")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*test_it is a Sweep, which needs fmha-harness's plugin*"])
    assert pytester.runpytest_subprocess("--fmha-report=r.jsonl", "--dry-run").parseoutcomes() == {
        "dry_run": 1
    }


def test_a_check_that_is_meant_to_fail_is_reported_but_does_not_fail_the_run(project):
    project.executable("wrong", "echo 'Checks........: FAILED'; exit 1")
    project.write(
        "test_it.py",
        """
        from fmha_harness import check_kernel

        def test_it():
            assert not check_kernel("./wrong", exitfirst=True)
        """,
    )
    assert project.pytest("test_it.py").ret == 0
    assert [line["type"] for line in project.lines()] == ["run", "case", "shrunk", "finding", "summary"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--fmha-isolate"]])
def test_only_a_failures_reproducer_keeps_a_temporary_folder(project, monkeypatch, tmp_path, options):
    project.write(
        "library.py", "import tempfile\nKEPT_UNTIL_EXIT = tempfile.TemporaryDirectory(prefix='library')"
    )
    project.write(
        "test_it.py",
        KERNEL
        + """
from fmha_harness import FmhaArgs, check_kernel, fmha_harness

def scaled(gain):
    def closure(q, k, v, scale):
        import library
        return attention(q, k, v, scale * gain)
    return kernel(precisions="fp32", head_dims=[16])(closure)

def test_right():
    fmha_harness(scaled(1), FmhaArgs(8, 8, 16, precision="fp32"))
    assert check_kernel(scaled(1.0), shard="1/200")

def test_wrong():
    fmha_harness(scaled(2), FmhaArgs(8, 8, 16, precision="fp32"))
""",
    )
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.pytest("test_it.py", *options).assert_outcomes(passed=1, failed=1)
    copy = Path(project.cases()[-1]["kernel"].rpartition(":")[0])
    assert (list(tmp_path.iterdir()), list(tmp_path.glob("*/*"))) == ([copy.parents[1]], [copy.parent])
    assert copy.is_file()
