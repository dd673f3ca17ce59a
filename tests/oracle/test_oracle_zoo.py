"""The smoke tier fails every planted fault, and passes every correct variant.

benchmarks/zoo_score.py runs the whole tier on every correct variant over many seeds; here each gets a slice.
"""

import pytest
import torch
import zoo
import zoo_8bit
from in_process import caught, failures, first_failure, tier

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters import emulated
from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.attention.precision.recipes import RECIPES
from fmha_harness.cases.geometry import flops
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject

RAISES = {"divides_by_key_count", "reads_past_the_table", "large_window_exhausts_memory"}


def likeliest_first(cases):
    """The same cases, but the small ones with many features go ahead, which finds most faults much sooner."""
    small = [case for case in cases if flops(case) < 2e7]
    busiest = sorted(small, key=lambda case: -len(needed_parameters(case)))
    particular = [case for case in cases if case.probe in ("nan_query", "masked_nan")]
    thorough = [case for case in small if not case.probe]
    return list(dict.fromkeys([*busiest[:8], *thorough[:3], *particular, *busiest[8:60], *thorough, *cases]))


def assert_caught(name, function, cases):
    answer = first_failure(name, function, cases)
    assert answer.outcome == ("error" if name in RAISES else None), answer.stderr


@pytest.mark.parametrize("name", zoo.FAULTS)
@pytest.mark.slow
def test_the_smoke_tier_catches(name):
    function = zoo.FAULTS[name]()
    assert_caught(name, function, likeliest_first(tier("smoke", Subject(function).claims)))


@pytest.mark.parametrize("name", zoo.HUGE_FAULTS)
@pytest.mark.slow
def test_smokes_large_indices_catch(name):
    function = zoo.HUGE_FAULTS[name]()
    cases = tier("smoke", Subject(function).claims)
    assert_caught(name, function, [c for c in cases if c.seq_len > 32768 or c.probe in FAR_PROBES])


@pytest.mark.parametrize("name", [*zoo.CORRECT, "with no switch set"])
@pytest.mark.slow
def test_a_correct_variant_passes(name):
    function = zoo.CORRECT.get(name, zoo.dense)()
    cases = tier("smoke", Subject(function).claims)
    assert [(case.id, answer.stdout, answer.stderr) for case, answer in failures(function, cases)] == []


@pytest.mark.parametrize("name", zoo_8bit.FAULTS)
@pytest.mark.slow
def test_the_smoke_tier_catches_in_8_bits(name):
    function = zoo_8bit.make(name)
    fixed = {"recipe": recipe} if (recipe := zoo_8bit.FAULTS[name]) else {}
    cases = tier("smoke", Subject(function).claims, **fixed)
    assert_caught(name, function, sorted(cases, key=lambda case: not case.kv_precision))


@pytest.mark.parametrize("name", zoo_8bit.CORRECT)
@pytest.mark.slow
def test_a_correct_8_bit_variant_passes(name):
    function = zoo_8bit.make(name)
    assert list(failures(function, tier("smoke", Subject(function).claims))) == []


@pytest.mark.parametrize(("turn", "recipe"), list(enumerate(RECIPES)))
@pytest.mark.slow
def test_the_emulated_kernel_passes_under(turn, recipe):
    cases = tier("smoke", Subject(emulated.attention).claims, recipe=recipe)[turn % 3 :: 3]
    assert len(cases) > 3
    assert list(failures(emulated.attention, cases)) == []


def sixteen_bit_softmax(level, sign=1):
    @kernel(level=level, devices="cpu")
    def attention(q, k, v, scale):
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        scores = (q.float() @ k.float().mT * scale).to(q.dtype)
        weights = (scores - scores.amax(-1, keepdim=True)).exp() if k.shape[2] else scores
        weights = weights / weights.sum(-1, keepdim=True)
        return sign * (weights.float() @ v.float()).to(q.dtype)

    return attention


@pytest.mark.slow
def test_a_16_bit_softmax_passes_at_o2_and_fails_at_o1():
    cases = tier("smoke", Subject(sixteen_bit_softmax("O2")).claims)[::7]
    cases = [case for case in cases if case.seq_len < 300]  # on longer ones its bound can verify nothing
    assert list(failures(sixteen_bit_softmax("O2"), cases)) == []
    assert "FAILED" in next(failures(sixteen_bit_softmax("O1"), cases))[1].stdout
    assert "FAILED" in next(failures(sixteen_bit_softmax("O2", sign=0), cases))[1].stdout


@pytest.mark.parametrize("keys", [2064, 4097, 12000])
def test_a_sum_that_starts_at_the_sink_and_adds_key_by_key_passes(keys):
    def attention(q, k, v, scale, sinks):
        weights = torch.cat([sinks.view(1, -1, 1, 1), q @ k.mT * scale], -1)
        weights = (weights - weights.amax(-1, keepdim=True)).exp()
        total = weights.numpy().cumsum(-1)[..., -1:]  # torch would sum in float64
        return weights[..., 1:] @ v / torch.from_numpy(total)

    case = FmhaArgs(keys, keys, 8, 1, 48, "fp32", num_kv_heads=1, seq_len_q=1, sinks=True, probe="flat")
    assert not list(failures(kernel(precisions="fp32")(attention), [case]))


def test_a_case_that_zeros_would_pass_is_unverified():
    case = FmhaArgs(seq_len=8192, min_seq_len=8192, seq_len_q=1, precision="bf16", probe="same_sign")
    assert execute(Subject(sixteen_bit_softmax("O2")), case.to_flags()).outcome == "unverified"


@pytest.mark.parametrize(("precision", "passes"), [("fp16_fp32", True), ("bf16", False)])
def test_at_od_only_fp16_may_round_inside_the_fused_op(precision, passes):
    function = kernel(level="OD")(zoo.CORRECT["prescaled"]())
    assert (not list(failures(function, [FmhaArgs(head_dim=40, precision=precision)]))) == passes


def test_a_declared_narrow_accumulator_and_nondeterminism_are_allowed():
    cases = [FmhaArgs(seq_len=2000, min_seq_len=2000, seq_len_q=4, precision="fp16")]
    assert list(caught(zoo.FAULTS["accumulates_in_16_bits"](), cases))
    assert not list(failures(kernel(precisions="fp16")(zoo.FAULTS["accumulates_in_16_bits"]()), cases))
    assert not list(failures(kernel(deterministic=False)(zoo.FAULTS["varies_between_calls"]()), cases))
