"""The front doors on a bundled binary that writes zeros, which its own data often hide."""

import extra_builds
import pytest

from fmha_harness import FmhaArgs

pytestmark = pytest.mark.toolchain

EXE = "bin/fmha.exe"


@pytest.fixture
def plant(project, monkeypatch):
    (project.path / "bin").mkdir()
    (project.path / EXE).symlink_to(extra_builds.planted_program())
    (project.path / "bin/fmhca.exe").symlink_to(extra_builds.planted_program("fmhca"))
    return lambda fault: monkeypatch.setenv("PLANTED_FAULT", fault)


def test_check_is_red_for_zeros_above_8192_keys(project, plant):
    plant("zeros_above_8192_keys")
    checked = project.cli("check", EXE, "--report=report.jsonl")
    assert (checked.returncode, "of its bound" in checked.stdout) == (1, False)
    failed = [FmhaArgs.from_flags(c["argv"][1:]) for c in project.cases() if c["outcome"] == "mismatch"]
    assert {case.precision for case in failed} == {"fp16", "fp16_fp32", "bf16", "fp32"}
    assert any(case.causal and case.seq_len_q is None for case in failed)
    smallest = next(line for line in project.lines() if line["type"] == "shrunk")["case"]
    assert 8192 < FmhaArgs.from_flags(smallest["argv"][1:]).seq_len < 8400
    assert project.cli("run", *smallest["argv"]).returncode == 1


def test_no_long_case_of_the_old_sweeps_passes_with_those_zeros(project, plant):
    plant("zeros_above_8192_keys")
    chosen = ("tests/sweeps/test_fmha.py::test_bf16", "-m", "fmha", "-k", "s16384-d16-b3-h4-min")
    project.pytest(*chosen, "--disable-rules", "--fmha-cpu-budget=none", "--maxfail=1")
    [case] = project.cases()
    assert (case["outcome"], "-range-v" in case["argv"]) == ("mismatch", True)


CASES = """
from fmha_harness import *

FLAGS = '''
-fp16
-bf16 -causal-mask
-e4m3
-e4m3 -scale-bmm2 0.001
-int8 -scale-softmax 1
-x-fp32 -save-softmax
-d 1
-use-attention-sinks -sliding-window-size 1
-use-attention-sinks -alibi
-use-attention-sinks -s 1 -s-q 1 -x-seed 226 -bf16
-softcapping-scale-bmm1 1 -d 40
-scale-v 0 -scale-bmm1 0
-x-kv-lens 3,9000 -b 2
-epsilon 0.9
'''
base = FmhaArgs(9000, 9000, seq_len_q=3, layout="contiguous_q_kv")
test_self = Sweep([base.with_flags(line.split()) for line in FLAGS.strip().splitlines()])
cross = FmhcaArgs(3, 9000, 3)
test_cross = Sweep(
    [cross, cross.with_flags(["-e4m3", "-scale-v", "0"]), cross.with_flags(["-e4m3", "-epsilon", "0.2"])],
    exe_path="bin/fmhca.exe",
)
"""


def test_one_row_of_zeros_fails_whatever_the_flags_and_the_right_kernel_passes(project, plant):
    project.write("test_it.py", CASES)
    plant("none")
    project.pytest("test_it.py").assert_outcomes(passed=17)
    plant("last_row_zero")
    project.pytest("test_it.py").assert_outcomes(failed=17)
