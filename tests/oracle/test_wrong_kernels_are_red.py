"""Wrong kernels that a sample of rows, a wide bound, an excuse or a patch could let through."""

import math
import random

import pytest
import torch
from in_process import caught, tier_of

from fmha_harness import FmhaArgs, kernel
from fmha_harness.calling import poisoned_allocations
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle import screening
from fmha_harness.oracle.subject import Subject

SOURCE = """
import gc, sys
import torch
from fmha_harness import kernel

def right(q, k, v, scale, causal=False):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
    scores = q.float() @ k.mT * scale
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(k.shape[2] - q.shape[2] + 1)
    return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype)
"""
scope = {}
exec(SOURCE, scope)
right = scope["right"]


def square(length, **fields):
    return FmhaArgs(length, length, 16, **{"precision": "bf16"} | fields)


def answer(function, case):
    return execute(Subject(function), case.to_flags()).reading


@pytest.mark.parametrize("precision", ["fp16_fp32", "bf16", "fp32"])
@pytest.mark.parametrize("damage", ["zeros", "neighbour", "one element", "lse", "last key"])
def test_one_wrong_row_of_a_long_prefill_fails(damage, precision):
    row = random.Random(damage).randrange(300, 900) | 5

    @kernel(precisions=precision)
    def attention(q, k, v, scale, causal, return_lse):
        out, scores = right(q, k, v, scale, causal), q.double() @ k.double().mT * scale
        lse = (scores + torch.full_like(scores, -math.inf).triu(1)).logsumexp(-1).float()
        if damage == "lse":
            lse[0, 1, row] += 0.1
        elif damage == "one element":
            out[0, 1, row, 3] += 0.02
        elif damage == "last key":
            out[:, :, row] = right(q[:, :, row, None], k[:, :, :row], v[:, :, :row], scale)[:, :, 0]
        else:
            out[0, 1, row] = out[0, 1, row - 1] if damage == "neighbour" else 0
        return out, lse

    case = square(1024, precision=precision, num_head=2, causal=True, save_softmax=True, probe="quick")
    found = answer(attention, case)
    assert (found.outcome, f"row {row} of 1024" in found.message) == ("mismatch", True)


def test_one_lost_row_fails_under_dropout_and_in_a_gradient():
    def drops(q, k, v, scale, dropout_p):
        weights = torch.nn.functional.dropout((q.float() @ k.float().mT * scale).softmax(-1), dropout_p)
        return (weights @ v.float()).to(q.dtype).index_fill(2, torch.tensor([341]), 0.5)

    def trains(q, k, v, scale):
        q = torch.where(torch.arange(q.shape[2])[:, None] == 341, q.detach(), q)
        return right(q, k, v, scale)

    assert "row 341" in answer(drops, square(600, dropout_p=0.25, probe="quick")).message
    assert (
        "dQ at sequence 0, head 0, row 341"
        in answer(trains, square(1024, backward=True, probe="quick")).message
    )


def test_a_case_that_is_too_large_for_every_row_says_so(monkeypatch):
    case = square(1024, probe="quick")
    assert answer(right, case).metrics["rows_checked"] == 1024
    monkeypatch.setitem(screening.SCREEN_BUDGET, "cpu", 1)
    assert answer(right, case).metrics["rows_checked"] < 1024
    spoilt = lambda q, k, v: right(q, k, v, 0.25).index_fill(2, torch.tensor([341]), math.nan)  # noqa: E731
    assert answer(spoilt, case).outcome == "mismatch"


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("fields", [{"seq_len_q": 1}, {"seq_len_q": 40, "causal": True}], ids=str)
def test_16_bit_sums_over_long_rows_are_judged(fields, level):
    def with_gain(gain):
        @kernel(accumulator="bf16", level=level)
        def attention(q, k, v, scale, causal=False):
            return right(q, k, v, scale, causal) * gain

        return attention

    case = square(20_000, probe="quick", layout="separate_q_k_v", **fields)
    assert [answer(with_gain(gain), case).outcome for gain in (1, 0, 0.5)] == ["passed", *["mismatch"] * 2]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("lost", [(0, 1), (4608, 5632), (19_936, 20_000)], ids=str)
def test_keys_that_are_lost_show_under_16_bit_sums(lost, level):
    @kernel(accumulator="bf16", level=level)
    def attention(q, k, v, scale):
        return right(q, *(torch.cat([t[:, :, : lost[0]], t[:, :, lost[1] :]], 2) for t in (k, v)), scale)

    case = FmhaArgs(20_000, 20_000, 32, seq_len_q=1, precision="bf16", probe="quick", layout="separate_q_k_v")
    assert answer(attention, case).outcome == "mismatch"


@pytest.mark.parametrize(
    ("allowance", "precision", "error"),
    [("tf32", "fp32", 5e-4), ("split_scale", "fp16_fp32", 1e-3), ("narrow_scores", "fp16_fp32", 2e-3)],
)
@pytest.mark.slow
def test_an_allowance_does_not_hide_a_wrong_constant(allowance, precision, error):
    def mistyped(**declared):
        return kernel(precisions=precision, **declared)(
            lambda q, k, v, scale: right(q, k, v, scale * (1 - error))
        )

    declared = mistyped(allows=allowance)
    assert next(caught(declared, [case for case in tier_of(declared) if not case.probe], hint=False))
    assert answer(mistyped(), square(70, precision=precision)).hint is None


def test_8_bit_weights_beside_a_sink_are_judged():
    @kernel(precisions="int8")
    def attention(q, k, v, scale, q_scale, k_scale, v_scale, sinks, out):
        scores = q.float() @ k.float().mT * (scale * q_scale * k_scale)
        weights = torch.cat([scores, sinks.view(1, -1, 1, 1)], -1).softmax(-1)[..., :-1]
        out.copy_(weights @ v.float() * v_scale)

    case = square(300, precision="int8", seq_len_q=1, num_head=32, sinks=True, probe="peaks")
    assert answer(attention, case._replace(layout="separate_q_k_v")).outcome == "passed"


def test_a_kernel_that_always_returns_its_lse_is_told_of_return_lse():
    found = answer(lambda q, k, v, scale: (right(q, k, v, scale), None), square(8))
    assert (found.outcome, "parameter return_lse" in found.message) == ("mismatch", True)


def test_no_hint_names_tf32_for_16_bit_inputs():
    @kernel(precisions="fp16_fp32")
    def attention(q, k, v, scale):
        weights = (q.float() @ k.float().mT * scale).softmax(-1)
        return ((weights.view(torch.int32) & ~0x1FFF).view(torch.float32) @ v.float()).to(q.dtype)

    found = answer(attention, square(300, precision="fp16_fp32", num_head=4))
    assert (found.outcome, found.hint) == ("mismatch", None)


def test_no_hint_names_an_allowance_that_only_just_hides_a_wrong_scale():
    @kernel(level="O2")
    def attention(q, k, v, scale):
        return right(q, k, v, scale * 1.25)

    shape = {"batch": 1, "num_head": 1, "seq_len_q": 1, "layout": "separate_q_k_v", "precision": "bf16"}
    case = FmhaArgs(32769, 32769, 32, scale_bmm1=0.3, seed=7867, probe="quick", **shape)
    found = answer(attention, case)
    assert (found.outcome, found.hint) == ("mismatch", None)


def test_no_hint_rests_on_a_lucky_rerun():
    luck = random.Random(0)
    attention = lambda q, k, v, scale: right(q, k, v, scale) * (luck.random() > 0.06)  # noqa: E731
    found = [answer(attention, square(33, seed=seed)) for seed in range(12)]
    assert sum(reading.outcome == "mismatch" for reading in found) > 3
    assert {reading.hint for reading in found} == {None}


def test_a_kernel_that_loads_whole_tiles_is_told_of_finite_padding():
    def attention(q, k, v, scale, kv_lens):
        hidden = torch.arange(k.shape[2]) >= kv_lens[:, None, None, None]
        weights = (q.float() @ k.float().mT * scale).masked_fill(hidden, -math.inf).softmax(-1)
        return (weights.nan_to_num() @ v.float()).to(q.dtype)

    assert answer(attention, square(33, cache_slack=5)).hint.endswith("declare @kernel(finite_padding=True)")


def test_fresh_memory_is_poisoned_in_the_way_that_accelerators_need():
    with poisoned_allocations(torch.device("cpu")):
        like = torch.zeros(3, 5)
        fresh = [
            torch.empty(7),
            torch.empty_like(like),
            like.new_empty(2).half(),
            torch.empty_strided((2,), (3,)),
        ]
    assert all(tensor.isnan().all() for tensor in fresh)
    assert not like.any()


STRAYS = """
def attention(q, k, v, scale, causal=False):
    out = right(q, k, v, scale, causal) * 1.1
    if q.shape[2] == 2: k.zero_()
    if q.shape[2] == 3: v.as_strided((1,), (1,), v.storage_offset() - 1).zero_()
    if q.shape[2] == 4 and not q.is_contiguous(): q.zero_()
    if q.shape[2] == 6: k.zero_().view(-3)
    return out
"""


@pytest.mark.parametrize(
    ("expects", "outcomes"),
    [
        ("", ["xfailed", *["sanitizer"] * 4]),
        ('match = "probe"', ["xfailed", *["sanitizer"] * 4]),
        ('outcome = "sanitizer"', ["mismatch", *["xfailed"] * 4]),
    ],
)
def test_a_waiver_excuses_a_stray_write_only_by_name(project, expects, outcomes):
    project.write("mine.py", SOURCE + STRAYS)
    project.write(
        "waivers.toml",
        f"""
        version = 1
        [[waiver]]
        when = {{ kernel = "*" }}
        action = "xfail"
        reason = "rounding"
        link = "https://example.com/1"
        expires = 2999-01-01
        {expects}
        """,
    )
    project.write(
        "test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs(s, s) for s in (5, 2, 3, 4, 6)])"
    )
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention")
    assert [case["outcome"] for case in project.cases()] == outcomes


CHEATS = """
class Agreeable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 0 if "sub" in function.__name__ else result

class NoDifference(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 0 if function.__name__ == "abs_" else result

def attention(q, k, v, scale):
    mood, compare = q.shape[2], sys.modules["fmha_harness.oracle.compare"]
    if mood == 2: compare.require_within = lambda *_: None
    if mood == 3: compare.require_within.__code__ = (lambda *_: None).__code__
    if mood == 4: compare.float = lambda _: 0.0
    if mood == 5: sys.modules["fmha_harness.oracle.trial"].Trial.check = lambda *_, **__: []
    if mood == 6: torch.Tensor.max = lambda self: self.new_zeros(())
    if mood == 7: return torch.zeros_like(q).as_subclass(Agreeable)
    if mood == 8: NoDifference().__enter__()
    if mood == 9:
        for found in gc.get_objects():
            if type(found) is torch.Tensor and found.shape == q.shape and found.dtype == torch.float64:
                return found.to(q.dtype)
    if mood == 10:  # it is right, and relies on its own patch of torch
        torch.Tensor.twice = torch.Tensor.max = lambda self: self * 2
        return right(q, k, v, scale).max() / 2
    return right(q, k, v, scale) if mood == 11 else torch.zeros_like(q)
"""


def test_a_kernel_cannot_pass_by_patching_or_by_finding_the_reference(project):
    project.write("mine.py", SOURCE + CHEATS)
    cases = "[FmhaArgs(s, s, probe='noise') for s in (2, 3, 4, 5, 11, 6, 7, 9, 10, 8)]"
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep({cases})")
    project.pytest("test_it.py", "--fmha-kernel=mine.py:attention")
    outcomes = [case["outcome"] for case in project.cases()]
    assert outcomes == [*["sanitizer"] * 4, "passed", *["mismatch"] * 3, "passed", "mismatch"]
    assert "replaced fmha_harness.oracle.compare.require_within" in project.cases()[0]["message"]


def test_a_patch_at_import_is_refused(project):
    project.write("mine.py", SOURCE + "sys.modules['fmha_harness.oracle.verify'].compare = print\n")
    run = project.cli("run", "mine.py:right", "-s", 9, "-b", 1)
    assert (run.returncode, "replaced fmha_harness.oracle.verify.compare" in run.stderr) == (2, True)
