"""Each planted backward or dropout fault fails a case, and no correct variant does."""

from functools import cache

import pytest
import zoo_backward
from in_process import caught, failures, tier
from zoo_backward import BACKWARD_FAULTS, CORRECT, DROPOUT_FAULTS
from zoo_backward_kernel import training

from fmha_harness.adapters import torch_sdpa
from fmha_harness.oracle.subject import Subject

# To save time, a fault meets only one case: the plainest, with these flags.
_SHORT, _TALL = "-s 4099 -min-s 4099 -s-q 3", "-s 20 -min-s 20 -x-s-q"
WHERE = {
    "delta_of_128_channels": "-d 256",
    "softcap_not_differentiated": "-softcapping-scale-bmm1 1",
    "backward_without_alibi": "-x-alibi",
    "backward_causal_top_left": f"-causal-mask {_SHORT}",
    "backward_window_too_wide": "-x-window 63,0",
    "hidden_keys_leak": "-s 33 -min-s 33 -x-s-q 70 -causal-mask",
    "empty_rows_give_nan": "-s 33 -min-s 33 -x-s-q 70 -causal-mask",
    "masks_by_multiplying": "-causal-mask",
    "ds_through_fp16": "-bf16",
    "lse_saved_in_16_bits": f"{_TALL} 600 -x-alibi",
    "last_query_tile_skipped": f"{_TALL} 600",
    "group_overwrites": "-h 4 -gqa 2",
    "group_is_averaged": "-h 4 -gqa 2",
    "group_gradients_cycled": "-h 4 -gqa 2",
    "keys_without_queries_unwritten": "-x-q-lens 0,96 -x-kv-lens 5,96",
    "unseen_keys_unwritten": f"-x-window 0,0 {_SHORT}",
    "gradients_summed_in_16_bits": f"{_TALL} 2100 -b 1 -h 1",
    "sums_in_any_order": f"{_TALL} 2100 -b 1 -h 1",
    "sinks_get_no_gradient": "-use-attention-sinks",
    "sinks_gradient_of_first_sequence": "-use-attention-sinks",
    **dict.fromkeys(DROPOUT_FAULTS, "-s 260 -min-s 260 -gqa 1 -x-dropout 0.5"),
    "keeps_at_the_drop_rate": "-s 33 -min-s 33 -x-dropout 0.9",
}


def smoke(function):
    return tier("smoke", Subject(function).claims, backward=True)


def case_for(fault):
    return smoke(training())[0].with_flags(WHERE.get(fault, "").split())


@cache
def passes_without_faults(case):
    return not list(failures(training(), [case]))


@pytest.mark.parametrize(("fault", "kind"), (BACKWARD_FAULTS | DROPOUT_FAULTS).items())
@pytest.mark.slow
def test_a_planted_fault_is_caught_and_named(fault, kind):
    case = case_for(fault)
    [(_, answer)] = failures(getattr(zoo_backward, fault), [case])
    assert f": {kind}, on the inputs of the probe" in answer.stdout, answer.stdout + answer.stderr
    assert passes_without_faults(case)


@pytest.mark.parametrize("name", CORRECT)
@pytest.mark.slow
def test_a_correct_variant_raises_no_alarm(name):
    function = CORRECT[name]()
    small = [case for case in smoke(function) if case.seq_len <= 130 and case.head_dim <= 72]
    plain, dropping = ([case for case in small if bool(case.dropout_p) == wanted] for wanted in (False, True))
    turn = list(CORRECT).index(name)
    cases = [*plain[turn :: len(plain) // 3 + 1], dropping[turn % len(dropping)]]
    assert [answer.stdout + answer.stderr for _, answer in failures(function, cases)] == []


@pytest.mark.parametrize("name", ["attention", "math"])
def test_torch_raises_no_alarm(name):
    function = getattr(torch_sdpa, name)
    cases = [case for case in smoke(function) if not case.kv_lens and 0 < case.seq_len <= 130]
    cases = [case for case in cases if not case.probe and case.head_dim <= 72]
    cases = [*cases[::6], next(case for case in cases if case.dropout_p)]
    assert [answer.stdout + answer.stderr for _, answer in failures(function, cases)] == []


@pytest.mark.slow
def test_sums_in_the_input_type_pass_once_declared():
    case = case_for("gradients_summed_in_16_bits")
    assert not list(failures(training("gradients_summed_in_16_bits", gradient_tile=16), [case]))
    assert list(caught(training("gradients_summed_in_16_bits", gradient_tile=1024), [case]))


@pytest.mark.parametrize(("device", "passes"), [("cpu", True), ("cuda", False)])
def test_a_declaration_for_one_device_holds_only_there(device, passes):
    function = training("gradients_summed_in_16_bits", on={device: {"gradient_tile": 16}})
    assert (not list(failures(function, [case_for("gradients_summed_in_16_bits")]))) == passes
