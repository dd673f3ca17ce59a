"""Four quick tests that show the set-up works. They are in NVIDIA's style: functions and decorators."""

import pytest

from fmha_harness import FmhaArgs, Skip, XFail, apply_rule, fmha_harness, idfn
from rules import compute_cap_specific_rule, corner_case_rule, native_head_size, sm80_only

pytestmark = pytest.mark.debug
EXE = "bin/fmha.exe"


def rounding_exceeds_zero_tolerance(case):
    return XFail("no 16-bit result is exact", outcome="mismatch")


@pytest.mark.parametrize("fmha_arg", [FmhaArgs()], ids=idfn)
@apply_rule(native_head_size)
def test_default(fmha_arg, rules, dryrun, gpu_compute_cap):
    fmha_harness(EXE, fmha_arg, rules, dryrun, gpu_compute_cap=gpu_compute_cap)


@pytest.mark.parametrize("fmha_arg", [FmhaArgs(seq_len=16, head_dim=64)], ids=idfn)
@apply_rule(corner_case_rule)
@apply_rule(Skip("corner_case_rule binds only binaries, and this test is to show a skip"))
def test_rule_skips(fmha_arg, rules, dryrun, gpu_compute_cap):
    fmha_harness(EXE, fmha_arg, rules, dryrun, gpu_compute_cap=gpu_compute_cap)


@pytest.mark.parametrize("fmha_arg", [FmhaArgs()], ids=idfn)
@apply_rule(compute_cap_specific_rule)
def test_unknown_gpu_launches(fmha_arg, rules, dryrun, mock_gpu_compute_cap):
    fmha_harness(EXE, fmha_arg, rules, dryrun, gpu_compute_cap=mock_gpu_compute_cap)


@pytest.mark.parametrize("fmha_arg", [FmhaArgs(seq_len=4096, head_dim=256, epsilon=0)], ids=idfn)
@pytest.mark.parametrize("rules", [[rounding_exceeds_zero_tolerance]], ids=idfn)
@apply_rule(sm80_only)
def test_check_can_fail(fmha_arg, rules, dryrun, gpu_compute_cap):
    fmha_harness(EXE, fmha_arg, rules, dryrun, gpu_compute_cap=gpu_compute_cap)
