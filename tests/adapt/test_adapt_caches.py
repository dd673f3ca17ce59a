"""Appends, scales, formats and backward functions are read from a signature that is not the contract's."""

import foreign_caches
import pytest

from fmha_harness import FmhaArgs
from fmha_harness.contract.claims import declaration_of
from fmha_harness.conventions.bench import Bench
from fmha_harness.conventions.entry import as_function
from fmha_harness.conventions.study import notes, study
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject

DECODE = FmhaArgs(
    precision="bf16",
    batch=3,
    num_head=4,
    num_kv_heads=2,
    seq_len=40,
    seq_len_q=1,
    kv_lens=(40, 7, 17),
    probe="noise",
)


def read(name):
    bench = Bench(function := as_function(getattr(foreign_caches, name)))
    draft = study(function, bench)
    return bench.kernel(draft), " ".join(notes(draft))


def outcomes(function, *cases):
    """Those that are no pass."""
    answers = (execute(Subject(function), case.to_flags(), hint=False) for case in cases)
    return [answer.reading.outcome for answer in answers if answer.reading.outcome != "passed"]


def test_a_fused_step_is_read_whole():
    function, words = read("fused_step")
    claims = declaration_of(function).claims
    assert (claims.kv_precisions, claims.declares("kv_scales"), "WRONG" in words) == (
        ("e4m3",),
        "head",
        False,
    )
    assert "appended to the cache, at `slot_mapping`" in words
    assert outcomes(function, DECODE, DECODE._replace(kv_precision="e4m3", dummies=2)) == []


@pytest.mark.parametrize("name", ["first_heads_scale", "multiplying_append"])
def test_a_fault_in_its_scales_is_not_read_as_a_convention(name):
    assert outcomes(read(name)[0], DECODE._replace(kv_precision="e4m3")) == ["mismatch"]


def test_a_kernel_that_takes_only_a_quantized_cache():
    function, _ = read("int8_only")
    assert declaration_of(function).claims.declares("kv_scales") == "token"
    assert outcomes(function, DECODE._replace(kv_precision="int8"), DECODE) == ["unsupported"]


def test_an_optional_append_to_a_padded_cache():
    function, words = read("with_kvcache")
    assert "The lengths do not count them" in words
    assert outcomes(function, DECODE._replace(append=True, seq_len_q=3)) == []


def test_a_backward_function_beside_the_forward_one():
    function, words = read("attn_fwd")
    assert "Its backward pass is `attn_bwd`" in words
    case = FmhaArgs(seq_len=20, min_seq_len=20, num_head=2, precision="bf16", backward=True, probe="noise")
    assert outcomes(function, case, case._replace(save_softmax=True)) == []
