"""The programs' own check must fail a wrong kernel, at the default epsilons."""

import extra_builds
import pytest
from library_calls import FMHA
from program_runs import PRECISIONS, Run

pytestmark = pytest.mark.toolchain

SHAPE = "-b 2 -h 4 -s 200 -d 32"
SAMPLED = "-b 2 -h 2 -s 2048 -d 32"


def planted(fault, flags):
    return Run(extra_builds.planted_program(), flags, PLANTED_FAULT=fault)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("fault", "flags"),
    [
        ("nothing_written", ""),
        ("scale", ""),
        ("last_head_lost", ""),
        ("last_row_off_by_one", ""),
        ("first_kv_head_for_all", "-gqa 2"),
        ("window_too_wide", "-sliding-window-size 54"),
        ("pages_in_order", "-paged-kv"),
        ("statistic", "-save-softmax -contiguous-q-kv"),
        (f"ignores_{FMHA['CAUSAL']}", "-causal-mask"),
        (f"ignores_{FMHA['MASK']}", "-custom-mask"),
        (f"ignores_{FMHA['CHUNKS']}", "-chunked-attention-size 64"),
        (f"ignores_{FMHA['ALIBI']}", "-alibi"),
        (f"ignores_{FMHA['SINKS']}", "-use-attention-sinks"),
        (f"ignores_{FMHA['SOFTCAP']}", "-softcapping-scale-bmm1 2"),
        (f"ignores_{FMHA['KV_LENS']}", "-pad-s -min-s 100 -fix-s"),
    ],
)
def test_a_planted_fault_fails(fault, flags, precision):
    flags = f"{SHAPE} {precision} {flags}"
    planted("none", flags).assert_passed()
    planted(fault, flags).assert_failed()


@pytest.mark.parametrize(
    ("fault", "infs"), [("one_inf", "1"), ("one_nan", "0"), ("last_row_off_by_one", "0")]
)
def test_one_bad_element_fails_a_sampled_case(fault, infs):
    run = planted(fault, SAMPLED)
    run.assert_failed()
    assert (run.fields["Failed"], run.fields["Infs"]) == ("1", infs)
    assert "Expected: 0x7e00" not in run.out


def test_a_row_of_zeros_is_compared_though_the_sample_lacks_it():
    flags = f"{SAMPLED} -range-v 4"
    right, wrong = planted("none", flags), planted("inner_row_zero", flags)
    right.assert_passed()
    wrong.assert_failed()
    assert int(wrong.fields["Rows checked"].split()[0]) == int(right.fields["Rows checked"].split()[0]) + 1


def test_no_epsilon_lets_an_inf_through():
    planted("one_inf", f"{SHAPE} -epsilon 1000 -v 0").assert_failed()
