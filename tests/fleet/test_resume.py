"""No repeated work: reuse within a run, resuming, and reports that survive a kill or a full disk."""

import os
import resource
import shlex
import signal
import subprocess
import sys
import xml.etree.ElementTree as ET
from collections import Counter

import pytest

LOGS = """
echo "$*" >> log
case "$*" in
  *"-b $(cat hang 2>/dev/null || echo 0) "*) touch hung; sleep 600;;
  *"-b ${WRONG:-0} "*) echo '<row> & "7" is off'; echo 'Checks........: FAILED'; exit 1;;
esac
echo 'Checks........: SUCCESS'
"""
SWEEP = "from fmha_harness import *\ntest_it = Sweep(grid(batch=list(range(1, 11))))\n"
PYTEST = [sys.executable, "-m", "pytest", "test_it.py", "--fmha-report=report.jsonl"]


@pytest.fixture
def launched(project):
    """The batch sizes launched since the last call."""
    project.executable("bin/fmha.exe", LOGS)
    project.write("test_it.py", SWEEP)

    def take():
        log = project.path / "log"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return sorted(int(line.partition("-b ")[2].split()[0]) for line in lines)

    return take


@pytest.mark.parametrize("workers", ["0", "2"])
def test_an_identical_command_is_launched_once_and_judged_by_each_tests_rules(
    project, launched, monkeypatch, workers
):
    monkeypatch.setenv("WRONG", "3")
    project.write(
        "test_it.py", SWEEP + "test_known = Sweep(grid(batch=[3, 4]), rules=XFail('known', match='row'))"
    )
    project.pytest("test_it.py", "-n", workers, "--junitxml=junit.xml")
    assert launched() == list(range(1, 11))
    assert Counter(c["outcome"] for c in project.cases()) == {
        "passed": 9,
        "mismatch": 1,
        "xfailed": 1,
        "xpassed": 1,
    }
    assert sum(case["reused"] for case in project.cases()) == 2
    junit = {
        test.get("name"): {item.get("name"): item.get("value") for item in test.iter("property")}
        for test in ET.parse("junit.xml").iter("testcase")
    }
    for case in project.cases():
        properties = junit[case["test"].partition("::")[2]]
        assert properties["fmha_outcome"] == case["outcome"]
        assert shlex.split(properties["fmha_reproduce"]) == ["bin/fmha.exe", *case["argv"][1:]]


def test_reuse_yields_to_an_option_a_changed_environment_and_a_rebuild(project, launched):
    project.write(
        "test_it.py",
        """
        from fmha_harness import *

        def test_it(monkeypatch):
            def reused():
                return fmha_harness("bin/fmha.exe", FmhaArgs()).reused

            answers = [reused(), reused()]
            monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
            answers += [reused(), reused()]
            with open("bin/fmha.exe", "a") as binary:
                binary.write("# rebuilt\\n")
            print("reused:", *answers, reused())
        """,
    )
    project.pytest("test_it.py", "-s").stdout.fnmatch_lines(["*reused: False True False True False"])
    assert launched() == [1] * 3
    project.pytest("test_it.py", "--fmha-no-reuse")
    assert launched() == [1] * 5


def test_after_two_kills_a_resumed_run_ends_with_every_case_exactly_once(project, launched, eventually):
    report = project.path / "report.jsonl"

    def kill_at(batch):
        hang = project.write("hang", str(batch))
        env = {**os.environ, "PYTHONPATH": os.getcwd()}
        run = subprocess.Popen([*PYTEST, "--fmha-resume=report.jsonl"], env=env, stdout=subprocess.DEVNULL)
        assert eventually((project.path / "hung").exists)
        os.kill(run.pid, signal.SIGKILL)
        run.wait()
        (project.path / "hung").unlink()
        hang.unlink()

    kill_at(7)
    assert launched() == [1, 2, 3, 4, 5, 6, 7]
    report.write_bytes(report.read_bytes()[:-40])  # as if the kill had come in the middle of a write
    project.write("test_it.py", SWEEP.replace("list(range(1, 11))", "[9, *range(1, 9)]"))
    kill_at(9)  # before it has come to any of the cases that passed
    assert launched() == [9]
    report.write_bytes(report.read_bytes() + b'{"schema": 1, "ty')
    project.write("test_it.py", SWEEP)
    result = project.pytest("test_it.py", "--fmha-resume=report.jsonl", "-n2")
    result.assert_outcomes(passed=10)
    result.stdout.fnmatch_lines(
        ["fmha resume: 5 passed*", "resumed 5: *", "warning: *cut short, and is dropped"]
    )
    assert launched() == [6, 7, 8, 9, 10]
    assert len({case["test"] for case in project.cases()}) == len(project.cases()) == 10


@pytest.mark.slow
def test_only_a_pass_of_the_same_kernel_device_and_command_is_resumed(
    project, launched, fake_gpus, monkeypatch
):
    def resumed(*args):
        result = project.pytest("test_it.py", "--fmha-resume=first.jsonl", *args)
        return result, launched()

    everything = list(range(1, 11))
    assert "first.jsonl can't be read" in resumed()[0].stderr.str()
    monkeypatch.setenv("WRONG", "3")
    project.pytest("test_it.py", "--fmha-report=first.jsonl")
    assert launched() == everything
    project.executable("bin/fmha.exe", LOGS)  # a new date, but the same content
    assert resumed()[1] == [3]
    assert resumed("--fmha-wrap=env")[1] == everything
    project.executable("bin/fmha.exe", LOGS + "# rebuilt")
    result, batches = resumed()
    result.stdout.fnmatch_lines(["warning: nothing was resumed: the files of bin/fmha.exe have changed"])
    assert batches == everything
    project.executable("bin/fmha.exe", LOGS)
    fake_gpus("A100,80,40960,GPU-one")
    assert resumed()[1] == everything


def test_check_resumes_and_wraps_too(project, launched):
    def check(*args):
        return project.cli("check", "bin/fmha.exe", "--report=r.jsonl", "--resume=r.jsonl", *args)

    assert check().returncode == 0
    count = len(project.cases("r.jsonl"))
    assert len(launched()) > count  # a resumed case needs no second launch either
    assert (f"resumed {count}: " in check().stdout, launched()) == (True, [])
    project.executable("objects", '"$@"; exit 3')
    assert check("--wrap=./objects", "-x").returncode == 1
    assert project.cases("r.jsonl")[-1]["outcome"] == "sanitizer"


def test_any_variable_undoes_a_pass_but_those_of_a_session_that_the_kernel_does_not_name(
    project, monkeypatch
):
    project.write(
        "kernel.cpp",
        """
        #include <cstdio>
        #include <cstdlib>
        int main() {
            char name[] = "XAST_PATH";
            name[0] = 'F';
            bool wrong = std::getenv(name) || std::getenv("SLURM_LOCALID");
            std::puts(wrong ? "Checks........: FAILED" : "Checks........: SUCCESS");
            return wrong;
        }
        """,
    )
    subprocess.run([*os.environ.get("CXX", "c++").split(), "kernel.cpp", "-o", "kernel"], check=True)
    project.write(
        "test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs()], exe_path='kernel')"
    )
    monkeypatch.setenv("API_TOKEN", "a secret value")
    project.pytest("test_it.py", "--fmha-report=first.jsonl").assert_outcomes(passed=1)
    assert "secret value" not in (project.path / "first.jsonl").read_text()

    def resumed(**variables):
        with monkeypatch.context() as shell:
            for name, value in variables.items():
                shell.setenv(name, value)
            said = project.pytest("test_it.py", "--fmha-resume=first.jsonl").stdout.str()
        [case] = project.cases()
        return case["outcome"], case["resumed"], said

    retried = ["SHLVL", "OLDPWD", "SSH_CONNECTION", "GITHUB_RUN_ATTEMPT", "CI_JOB_ID", "SLURM_RESTART_COUNT"]
    assert resumed(**dict.fromkeys(retried, "7"))[:2] == ("passed", True)
    outcome, _, said = resumed(FAST_PATH="1", SHLVL="7")
    assert (outcome, "resumed: the environment differs in FAST_PATH\n" in said) == ("mismatch", True)
    outcome, _, said = resumed(SLURM_LOCALID="1")
    assert (outcome, "names one of the variables SLURM_LOCALID" in said) == ("mismatch", True)


def test_a_rebuilt_library_that_the_binary_links_invalidates_its_passes(project):
    def build(source, *options):
        project.write("source.cpp", source)
        subprocess.run([*os.environ.get("CXX", "c++").split(), "source.cpp", *options], check=True)

    library = 'const char* verdict() {{ return "Checks........: {}"; }}'
    project.write(
        "test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs()], exe_path='driver')"
    )
    build(library.format("SUCCESS"), "-shared", "-fPIC", "-o", "libkernel.so")
    driver = 'extern "C" int puts(const char*); const char* verdict(); int main() { puts(verdict()); }'
    build(driver, "-o", "driver", "-L.", "-lkernel", f"-Wl,-rpath,{project.path}")
    project.pytest("test_it.py").assert_outcomes(passed=1)
    build(library.format("FAILED"), "-shared", "-fPIC", "-o", "libkernel.so")
    project.pytest("test_it.py", "--fmha-resume=report.jsonl").assert_outcomes(failed=1)


def test_a_full_disk_is_a_clear_error_and_leaves_a_report_to_resume(project, launched):
    def with_room_for(size, *args):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        command = [*PYTEST, "-p", "no:cacheprovider", *args]
        return subprocess.run(command, capture_output=True, text=True, preexec_fn=limit, env=env)

    run = with_room_for(3000)
    assert run.returncode == pytest.ExitCode.INTERRUPTED
    assert "report.jsonl can't be written (File too large); free space" in run.stdout
    assert "Traceback" not in run.stdout + run.stderr
    kept = project.cases()
    assert 0 < len(kept) < len(launched()) < 10
    assert with_room_for(500, "--fmha-resume=report.jsonl").returncode == pytest.ExitCode.INTERRUPTED
    assert project.cases() == kept
    assert "No space left on device" in project.pytest("test_it.py", "--fmha-report=/dev/full").stderr.str()
