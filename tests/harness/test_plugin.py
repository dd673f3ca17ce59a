"""The pytest front door."""

import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

PASSES = "echo 'Checks........: SUCCESS'"


@pytest.mark.parametrize("workers", ["0", "2"])
def test_debug_on_the_bundled_kernel(project, workers):
    project.use_bundled_kernel()
    result = project.pytest("-m", "debug", "--mock-gpu", "sm80", "-n", workers)
    assert (result.ret, result.parseoutcomes()) == (0, {"passed": 2, "skipped": 1, "xfailed": 1})
    result.stdout.fnmatch_lines(
        [
            "fmha device: A100 (sm80), mocked for the rules; the hardware is cpu*",
            "fmha kernel: bin/fmha.exe (the bundled kernel, not yours*",
            "corner_case_rule * 1 *",
            "executed 3 on cpu: bin/fmha.exe (the bundled kernel)",
        ]
    )
    assert [line["type"] for line in project.lines()] == ["run", *["case"] * 4, "summary"]
    assert {line["schema"] for line in project.lines()} == {1}
    case = next(case for case in project.cases() if "test_default" in case["test"])
    assert (case["id"], case["device"], case["rules_device"]) == ("fp16-s256-d64-b1-h1", "cpu", "A100 (sm80)")
    assert (case["seconds"] > 0) != case["reused"]  # with two workers, its twin may get there first
    assert b"SUCCESS" in subprocess.run(case["argv"], capture_output=True, check=True).stdout


def test_bare_pytest_runs_debug_and_smoke_but_no_big_sweep(project):
    project.use_bundled_kernel()
    assert project.pytest().ret == 0
    assert {case["test"].split("::")[0] for case in project.cases()} == {
        "tests/sweeps/test_debug.py",
        "tests/sweeps/test_smoke.py",
    }
    assert {case["outcome"] for case in project.cases() if "smoke" in case["test"]} == {"passed"}


@pytest.mark.slow
def test_build_gates_do_not_bind_the_bundled_kernel(project):
    project.use_bundled_kernel()
    selection = ["tests/sweeps/test_fmha.py::test_e4m3", "--mock-gpu=sm90"]
    project.pytest(*selection).assert_outcomes(passed=8)
    project.pytest(*selection, "--dry-run").assert_outcomes(skipped=8)
    project.pytest(*selection, "--fmha-kernel", project.executable("theirs", PASSES)).assert_outcomes(
        skipped=8
    )


def test_debug_in_the_checkout_neither_expands_sweeps_nor_imports_torch(tmp_path):
    (tmp_path / "spy.py").write_text(
        "import sys\n"
        "from fmha_harness import Sweep\n"
        "Sweep.entries = None\n"
        "def pytest_unconfigure():\n"
        "    print('torch' in sys.modules)\n"
    )
    code = f"import sys, pytest; sys.path.append({str(tmp_path)!r}); sys.exit(pytest.main(sys.argv[1:]))"
    options = ["-m", "debug", "--fmha-kernel", "bin/fmha.exe", "-p", "spy", "-p", "no:cacheprovider"]
    command = [sys.executable, "-c", code, *options]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "False")


NVIDIA_STYLE = """
import pytest
from fmha_harness import *
from rules import *

def first(fmha_arg, **kwargs):
    return ["-first", kwargs["note"]]

def second(fmha_arg, gpu_compute_cap, **kwargs):
    if fmha_arg.seq_len == 512:
        pytest.skip("too long")
    return [f"-epsilon 0.0{gpu_compute_cap}", "-second"]

@pytest.mark.fmha
@pytest.mark.parametrize("fmha_arg", [FmhaArgs(128), FmhaArgs()._replace(seq_len=512)])
@pytest.mark.parametrize("rules", [[], [causal_mask, pad_s]], ids=idfn)
@apply_rule(first)
@apply_rule(second)
def test_style(fmha_arg, rules, dryrun, disable_rules, gpu_compute_cap):
    fmha_harness("bin/fmha.exe", fmha_arg, rules, dryrun, gpu_compute_cap=gpu_compute_cap, note="hi")
"""


def test_a_file_in_nvidias_style_runs_from_any_folder(project, monkeypatch):
    project.executable("bin/fmha.exe", PASSES)
    project.write("test/fmha/test_style.py", NVIDIA_STYLE)
    monkeypatch.chdir("test/fmha")
    project.pytest("--mock-gpu=8.6").assert_outcomes(passed=2, skipped=2)
    passed = [case for case in project.cases("test/fmha/report.jsonl") if case["outcome"] == "passed"]
    assert [case["test"].partition("[")[2] for case in passed] == [
        "default-fp16-s128-d64-b1-h1]",
        "causal_mask.pad_s-fp16-s128-d64-b1-h1]",
    ]
    assert {" ".join(case["argv"][-7:]) for case in passed} == {"-epsilon 0.086 -first hi -second -v 1"}
    project.pytest("--disable_rules", "--dryrun")
    disabled = project.cases("test/fmha/report.jsonl")
    assert [(case["outcome"], len(case["rules"])) for case in disabled] == [
        ("dry_run", n) for n in (0, 0, 2, 2)
    ]


def test_only_a_mismatch_satisfies_a_bare_xfail_mark(project):
    scripts = {"wrong": "echo 'Checks........: FAILED'; exit 1", "crash": "kill -SEGV $$", "good": PASSES}
    for name, script in scripts.items():
        project.executable(name, script)
    project.write(
        "test_it.py",
        """
        import pytest
        from fmha_harness import *

        @pytest.mark.xfail
        @pytest.mark.parametrize("exe", ["wrong", "crash", "good"])
        def test_it(exe):
            fmha_harness(exe, FmhaArgs())
        """,
    )
    project.pytest("test_it.py").assert_outcomes(xfailed=1, failed=1, xpassed=1)
    assert [case["outcome"] for case in project.cases()] == ["xfailed", "crash", "passed"]
    assert project.pytest("test_it.py", "--dry-run", "--junitxml=junit.xml").parseoutcomes() == {"dry_run": 3}
    assert ET.parse("junit.xml").find("testsuite").get("skipped") == "3"


@pytest.mark.parametrize(
    ("args", "fails"),
    [
        (["-m", "fmhca"], True),
        (["-m", "fmhca", "-n2"], True),
        (["-m", "debug", "--fmha-min-executed=3"], True),
        (["-m", "debug", "--fmha-min-executed=2"], False),
        (["-m", "fmhca", "--fmha-min-executed=0"], False),
        (["-m", "fmhca", "--dry-run"], False),
        (["-m", "fmhca", "-k", "d40"], False),
        (["-m", "fmhca", "-k", "d40", "--fmha-min-executed=1"], True),
        (["tests/sweeps/test_debug.py::test_rule_skips"], False),
        (["test_plain.py"], False),
    ],
)
@pytest.mark.slow
def test_a_run_that_executes_too_little_fails(project, args, fails):
    for name in ("fmha", "fmhca"):
        project.executable(f"bin/{name}.exe", PASSES)
    project.write("test_plain.py", "def test_plain(): assert 1 + 1 == 2")
    result = project.pytest(*args)
    assert result.ret == fails
    if fails:
        result.stdout.fnmatch_lines(
            ["FAILED: * cases were executed, but at least * stopped by *sm80_only (*"]
        )


@pytest.mark.parametrize(
    ("verdict", "args", "fails"),
    [
        ("FAILED", [], True),
        ("FAILED", ["-c", "bare.ini"], True),
        ("DISABLED", [], True),
        ("FAILED", ["-k", "known"], False),
        ("FAILED", ["-k", "known", "--fmha-min-passed=1"], True),
    ],
)
def test_a_run_that_verifies_nothing_fails(project, verdict, args, fails):
    project.executable("bin/fmha.exe", f"echo 'Checks........: {verdict}'; [ {verdict} = DISABLED ]")
    project.write("bare.ini", "[pytest]")
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        test_known = Sweep([FmhaArgs()], rules=[lambda case: XFail("known")])
        """,
    )
    result = project.pytest("test_it.py", *args)
    assert project.cases()[0]["outcome"] in ("xfailed", "unverified")
    assert (result.ret, "nothing is verified" in result.stdout.str()) == (fails, fails)


KEPT_CONFTEST = """
import pytest

def pytest_addoption(parser):
    parser.addoption("--dryrun", action="store_true", default=False)
    parser.addoption("--disable_rules", action="store_true", default=False)

@pytest.fixture
def dryrun(request):
    return request.config.getoption("--dryrun")

@pytest.fixture
def disable_rules(request):
    return request.config.getoption("--disable_rules")

@pytest.fixture
def gpu_compute_cap():
    return 80
"""


@pytest.mark.parametrize(
    ("place", "args"),
    [
        ("conftest.py", ["--dryrun", "--disable_rules"]),
        ("test/fmha/conftest.py", ["--dry-run", "--disable-rules", "test/fmha"]),
        ("test/fmha/conftest.py", ["--dryrun", "--disable_rules"]),  # found only while collecting
    ],
)
def test_nvidias_own_conftest_can_stay(project, place, args):
    project.write(
        place, KEPT_CONFTEST + 'pytest_plugins = ["fmha_harness.plugin"]' * (place == "conftest.py")
    )
    project.write("test/fmha/test_style.py", NVIDIA_STYLE)
    result = project.pytest("-o", "testpaths=.", "--ignore=tests", *args)
    assert (result.ret, result.parseoutcomes()) == (0, {"dry_run": 4})


@pytest.mark.parametrize("place", ["conftest.py", "deep/er/conftest.py"])
def test_a_suite_that_a_kernels_project_joins_keeps_its_own_dry_run_option(project, place):
    for name in ("conftest.py", "pytest.ini"):
        (project.path / name).unlink()
    project.write(place, "def pytest_addoption(parser): parser.addoption('--dry-run', action='store_true')")
    project.write("deep/er/test_it.py", "def test_it(pytestconfig): assert not pytestconfig.option.dry_run")
    project.pytest("deep").assert_outcomes(passed=1)
    assert project.cli("plan", "-m", "debug", "--gpu", "A100").returncode == 0


def test_a_path_outside_the_project_may_follow_its_option_after_a_space(project, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]")
    (tmp_path / "conftest.py").write_text("raise SystemExit('the project of the kernel, not ours')")
    kernel = project.executable(tmp_path / "fmha.exe", PASSES)
    assert project.pytest("-m", "debug", "--fmha-kernel", kernel, "-n1").ret == 0
    assert {case["kernel"] for case in project.cases()} == {str(kernel)}


def test_other_peoples_projects_are_left_alone(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.is_registered(sys.modules["fmha_harness.pytest_entry"])
            assert not {"fmha_harness.cases", "fmha_harness.plugin"} & set(sys.modules)
            assert not hasattr(pytestconfig.option, "dryrun")
        """
    )
    result = pytester.runpytest_subprocess("-Werror")
    result.assert_outcomes(passed=1, warnings=0)


@pytest.mark.slow
def test_a_mistyped_selection_leaves_a_finished_report_alone(project):
    project.executable("bin/fmha.exe", PASSES)
    assert project.pytest("-m", "debug").ret == 0
    finished = project.lines()
    for mistake in (["-m", "debgu"], ["-m", "debgu", "-n1", "--fmha-shard=1/2"], ["tests/swoops"]):
        assert project.pytest(*mistake).ret != 0
        assert project.lines() == finished


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--mock-gpu=A1000", "did you mean 'A100'"),
        ("--fmha-timeout=0", "not a number of seconds above 0"),
        ("--fmha-timeout=nan", "not a number of seconds above 0"),
        ("--fmha-min-executed=-1", "not a whole number"),
        ("--fmha-report=pytest.ini", "exists and is not a report"),
        ("--fmha-report=rules", "can't be written"),
    ],
)
def test_a_bad_option_is_a_usage_error(project, option, message):
    before = (project.path / "pytest.ini").read_text()
    result = project.pytest("-m", "debug", option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()
    assert (project.path / "pytest.ini").read_text() == before
