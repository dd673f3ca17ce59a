"""What the harness expects of a binary's check, against a numerical model of it."""

import pytest
from simulated_check import Simulation

from fmha_harness import FmhaArgs
from fmha_harness.kernels.binaries.decisive_data import blind_spot


def case_of(flags):
    return FmhaArgs.from_flags(f"-b 1 -h 1 {flags}".split())


@pytest.mark.parametrize(
    "flags",
    [
        "-s 32768 -d 40",
        "-s 8192 -d 128 -softcapping-scale-bmm1 2",
        "-s 8192 -scale-bmm1 0.0001",
        "-s 8192 -scale-bmm1 -0.3 -scale-v 0",
        "-s 8192 -epsilon 0.6",
        "-s 8192 -d 3",
        "-s 32768 -d 1",
        "-s 4096 -bf16",
        "-s 256 -e4m3",
        "-s 128 -e4m3 -scale-bmm2 0.01",
        "-s 8192 -e4m3-fp16 -d 128 -softcapping-scale-bmm1 30",
    ],
)
def test_in_a_second_launch_a_right_kernel_passes_with_room_and_each_row_of_zeros_fails(flags):
    decisive = blind_spot(case_of(flags)).decisive
    assert blind_spot(decisive) is None
    run = Simulation(decisive, rows=32)
    expected = run.reference()
    assert run.errors(run.kernel(), expected).max() < 0.7
    assert run.errors(0 * expected, expected).max(1).min() > 1
    if not decisive.ones_v:
        assert run.errors(run.kernel(keys=decisive.seq_len // 2), expected).max() > 1


def test_a_mean_in_v_alone_would_fail_a_right_kernel_that_accumulates_in_fp16():
    run = Simulation(case_of("-s 65536 -d 32 -range-v 4"), rows=32)
    assert run.errors(run.kernel(), run.reference()).max() > 1


@pytest.mark.parametrize(
    "flags", ["", "-bf16", "-e4m3", "-d 16", "-d 256", "-1s-q", "-scale-q 2", "-scale-v 0.25"]
)
def test_a_case_gets_one_launch_only_if_each_row_of_zeros_would_fail(flags):
    cases = [case_of(f"-fp16-fp32 -s {1 << power} {flags}") for power in range(2, 15)]
    alone = [case for case in cases if blind_spot(case) is None]
    assert 0 < len(alone) < len(cases)
    run = Simulation(alone[-1], rows=256)
    expected = run.reference()
    assert run.errors(0 * expected, expected).max(1).min() > 1
