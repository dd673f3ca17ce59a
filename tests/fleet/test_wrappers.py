"""`--fmha-wrap` and `--fmha-probe-skips`."""

import os
import shutil
import subprocess

import pytest

PASSES = "echo 'Checks........: SUCCESS'"
OVERRUNS_FOR_BATCH_2 = """
#include <cstdio>
#include <cstdlib>
#include <cstring>
int main(int argc, char** argv) {
  volatile char* buffer = static_cast<char*>(std::malloc(8));
  for (int i = 1; i + 1 < argc; ++i) {
    if (!std::strcmp(argv[i], "-b")) buffer[6 + std::atoi(argv[i + 1])] = 1;
  }
  std::puts("Checks........: SUCCESS");
}
"""
SANITIZER = """
echo "$1 $2 $3" > options
shift 5
"$@"
case "$*" in
  *"-b 2 "*) seq 99999; echo '========= RACECHECK SUMMARY: 3 hazards displayed'; seq 99999;;
  *"-b 3 "*) exit 86;;
  *"-b "[456]" "*)
    case "$*" in *"-b 5 "*) echo 'Unsupported config' >&2;; esac
    case "$*" in *"-b 6 "*) echo '========= Invalid __global__ read of size 2 bytes';; esac
    echo "========= Error: process didn't terminate successfully"
    echo '========= Target application returned an error'
    exit 86;;
  *) echo '========= ERROR SUMMARY: 0 errors';;
esac
"""


def sweep(project, batches):
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep(grid(batch={batches}))")


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind")
def test_a_finding_of_valgrind_fails_a_case_that_passes_without_it(project):
    project.write("kernel.cpp", OVERRUNS_FOR_BATCH_2)
    subprocess.run([*os.environ.get("CXX", "c++").split(), "kernel.cpp", "-o", "kernel"], check=True)
    sweep(project, [1, 2])
    project.pytest("test_it.py", "--fmha-kernel=kernel").assert_outcomes(passed=2)
    result = project.pytest("test_it.py", "--fmha-kernel=kernel", "--fmha-wrap", "valgrind -q")
    clean, overrun = project.cases()
    assert (result.ret, clean["outcome"], overrun["outcome"]) == (1, "passed", "sanitizer")
    assert overrun["message"] == "Invalid write of size 1"
    assert subprocess.run(overrun["argv"], capture_output=True).returncode == 86


def test_a_preset_runs_compute_sanitizer_and_reads_both_its_summary_and_its_exit_code(project, monkeypatch):
    project.executable("bin/fmha.exe", PASSES)
    sweep(project, [1, 2, 3, 4, 5, 6])
    project.executable("tools/compute-sanitizer", SANITIZER)
    monkeypatch.setenv("PATH", f"{project.path / 'tools'}:{os.environ['PATH']}")
    project.pytest("test_it.py", "--fmha-wrap=racecheck")
    outcomes = "passed sanitizer sanitizer crash unsupported sanitizer"  # an abort alone is no finding
    assert [case["outcome"] for case in project.cases()] == outcomes.split()
    assert (project.path / "options").read_text() == "--error-exitcode=86 --tool racecheck\n"


@pytest.mark.parametrize(
    ("wrapper", "is_memcheck"),
    [
        ("memcheck", True),
        ("compute-sanitizer -q -l 0 --x", True),
        ("compute-sanitizer --tool initcheck -q -q", False),
    ],
)
def test_memcheck_and_its_reproducer_run_without_caching_or_guards(
    project, monkeypatch, wrapper, is_memcheck
):
    project.executable("bin/fmha.exe", PASSES)
    sweep(project, [1])
    script = 'echo $PYTORCH_NO_CUDA_MEMORY_CACHING $FMHA_NO_GUARD_BANDS >> seen; shift 5; "$@"'
    project.executable("tools/compute-sanitizer", script)
    monkeypatch.setenv("PATH", f"{project.path / 'tools'}:{os.environ['PATH']}")
    project.pytest("test_it.py", f"--fmha-wrap={wrapper}").assert_outcomes(passed=1)
    subprocess.run(project.cases()[0]["argv"], check=True, capture_output=True)
    assert (project.path / "seen").read_text().splitlines() == ["1 cuda" if is_memcheck else ""] * 2


@pytest.mark.parametrize(("device", "is_exact"), [("cpu", True), ("cuda", False)])
def test_only_the_named_device_loses_its_guard_bands(project, monkeypatch, device, is_exact):
    project.write(
        "mine.py",
        f"""
        def attention(q, k, v):
            assert (q.untyped_storage().nbytes() == q.nbytes) == {is_exact}
            return ((q.double() @ k.double().mT * q.shape[3] ** -0.5).softmax(-1) @ v.double()).to(q.dtype)
        """,
    )
    monkeypatch.setenv("FMHA_NO_GUARD_BANDS", device)
    result = project.cli("run", "mine.py:attention", "-bf16", "-b", 1, "-s", 9, "-d", 24, "-x-probe", "noise")
    assert result.returncode == 0, result.stdout + result.stderr


def test_any_wrapper_can_object_and_its_words_stay_words(project):
    project.executable("bin/fmha.exe", f"""case "$*" in *"-b 3 "*) exit 9;; esac; {PASSES}""")
    sweep(project, [1, 2, 3])
    project.executable(
        "my tool", 'echo "$1" > word; shift; "$@" || exit; case "$*" in *"-b 2 "*) exit 1;; esac'
    )
    project.pytest("test_it.py", "--fmha-wrap='./my tool' '$(touch pwned); x'")
    assert [case["outcome"] for case in project.cases()] == ["passed", "sanitizer", "crash"]
    assert (project.path / "word").read_text() == "$(touch pwned); x\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fmha-wrap=memchek"], "did you mean 'memcheck'"),
        (["--fmha-wrap=env 'open"], "No closing quotation"),
        (["--fmha-probe-skips=1", "--dry-run"], "launches nothing"),
    ],
)
def test_a_bad_option_is_a_usage_error(project, options, message):
    result = project.pytest("-m", "debug", *options)
    assert (result.ret, message in result.stderr.str()) == (pytest.ExitCode.USAGE_ERROR, True)


def test_probes_sample_every_rule_and_name_the_skips_that_pass(project):
    project.executable(
        "bin/fmha.exe", f"""echo "$*" >> log; case "$*" in *"-d 512 "*) exit 1;; esac; {PASSES}"""
    )
    project.write(
        "test_it.py",
        """
        from fmha_harness import *
        def needed(case): return first_skip((case.head_dim == 512, "crashes"))
        def stale(case): return first_skip((case.head_dim == 80 and case.batch < 3, "once crashed"))
        test_it = Sweep(grid(head_dim=[80, 512], batch=list(range(1, 21))), rules=[needed, stale])
        test_too_slow = Sweep([FmhaArgs(seq_len=32768)])
        """,
    )
    samples = []
    for workers in ("-n0", "-n2"):
        result = project.pytest("test_it.py", workers, "--fmha-probe-skips=5")
        assert (result.ret, result.parseoutcomes()) == (0, {"passed": 18, "skipped": 23})
        result.stdout.fnmatch_lines(
            ["needed * 3 * 0", "stale * 2 * 2", "passes on cpu, though stale skips it: bin/*"]
        )
        samples.append(
            [(p["skipped_by"], p["id"], p["outcome"]) for p in project.lines() if p["type"] == "probe"]
        )
    assert samples[0] == samples[1]
    assert len((project.path / "log").read_text().splitlines()) == 2 * (18 + 5)
