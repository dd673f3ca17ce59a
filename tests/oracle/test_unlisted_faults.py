"""Faults that no list of sizes or values holds: smoke reaches them by its rules, under any seed."""

import pytest
import torch
from in_process import caught, failures, tier_of

from fmha_harness import FmhaArgs, kernel
from fmha_harness.cases.geometry import query_length

SEEDS = pytest.mark.parametrize("seed", [0, 1, 2])
SMALL = FmhaArgs(precision="bf16", seq_len=40, min_seq_len=40, head_dim=16, probe="noise")


def attend(q, k, v, scale, added=0, between=lambda raw: raw):
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = between(q.float() @ k.mT) * scale + added
    sees = (scores > -torch.inf).any(-1, keepdim=True)
    return (scores.where(sees, 0).softmax(-1) * sees @ v).to(q.dtype), scores.logsumexp(-1)


def banded(misjudge):
    def attention(q, k, v, scale, causal=False, window=None):
        left, right = (1 << 30 if side is None else side for side in window or (None, None))
        own, key = torch.arange(q.shape[2])[:, None] + k.shape[2] - q.shape[2], torch.arange(k.shape[2])
        seen = (key >= own - left) & (key <= own + (0 if causal else right))
        seen = seen & misjudge(own, key, left, right) if window else seen
        return attend(q, k, v, scale, torch.where(seen, 0, -torch.inf))[0]

    return attention


WINDOWS = {
    "an open right side reaches two tiles": lambda own, key, left, right: (
        (right < 1 << 30) | (key < own + 256)
    ),
    "the last tile is skipped at its edge": lambda own, key, left, right: (
        key // 64 <= (own + right - 1) // 64 + (right < 2)
    ),
    "positions are held in 16 bits": lambda own, key, left, right: key.short() >= own.short() - left,
    "the size is held in 16 bits": lambda own, key, left, right: (
        (left == 1 << 30) | (key >= own - left % 32768)
    ),
}


@SEEDS
@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_is_drawn_against_the_lengths(name, seed):
    function = banded(WINDOWS[name])
    is_long = "16 bits" in name
    cases = [c for c in tier_of(function, seed=seed) if c.window and (c.seq_len > 32768) == is_long]
    assert next(caught(function, [c for c in cases if is_long or query_length(c) > 128], hint=False), None)


@SEEDS
@pytest.mark.parametrize("tiles", [slice(0, 128), slice(64, 128), slice(-64, None)], ids=str)
def test_a_bias_hides_whole_tiles_of_rows_that_still_see_keys(tiles, seed):
    def attention(q, k, v, scale, bias):
        hidden = bias == -torch.inf
        is_spoilt = hidden[..., tiles].all(-1, True) & ~hidden.all(-1, True) & (k.shape[2] > 128)
        return attend(q, k, v, scale, bias)[0].masked_fill(is_spoilt, torch.nan)

    cases = [case for case in tier_of(attention, seed=seed) if case.seq_len > 128]
    assert next(caught(attention, cases, hint=False), None)


@SEEDS
def test_batches_and_tables_look_simpler_than_they_are(seed):
    def attention(q, k, v, cu_seqlens_q, block_table, kv_lens): ...

    cases = tier_of(attention, seed=seed)
    ragged = [case for case in cases if case.q_lens and len(set(case.q_lens)) > 1]
    assert any(sum(case.q_lens) == case.batch for case in ragged)
    assert any(sum(case.q_lens) == case.batch * case.q_lens[0] for case in ragged)
    assert any(case.q_lens != case.kv_lens and sum(case.q_lens) == sum(case.kv_lens) for case in ragged)
    assert {case.page_order for case in cases} == {None, "ordered", "swapped"}


def test_a_table_that_only_starts_and_ends_in_order_is_not_taken_for_contiguous():
    def attention(q, k, v, scale, block_table, kv_lens):
        [pages], [keys] = block_table, kv_lens
        if pages[-1] - pages[0] == len(pages) - 1:
            pages = pages[0] + torch.arange(len(pages))
        k, v = (x[pages].flatten(0, 1)[None, :keys].transpose(1, 2) for x in (k, v))
        return attend(q.transpose(1, 2), k, v, scale)[0].transpose(1, 2)

    paged = SMALL._replace(layout="paged_kv", tokens_per_block=16)
    cases = [paged._replace(page_order=order) for order in ("ordered", "swapped")]
    assert [case.page_order for case, _ in caught(attention, cases, hint=False)] == ["swapped"]


@pytest.mark.parametrize("name", ["output", "LSE"])
def test_a_result_must_outlast_a_later_call(name):
    buffers = {}

    def attention(q, k, v, scale, return_lse=False):
        results = dict(zip(("output", "LSE"), attend(q, k, v, scale), strict=True))
        results[name] = buffers.setdefault(name, results[name]).copy_(results[name])
        return tuple(results.values())

    cases = [SMALL._replace(save_softmax=True)]
    [(_, answer)] = caught(attention, cases, hint=False)
    assert f"a later call overwrote the {name} that an earlier one had returned" in answer.reading.message
    assert not list(failures(kernel(reuses_outputs=True)(attention), cases))


def test_a_case_with_many_tiles_is_repeated():
    calls = []

    def attention(q, k, v, scale):
        calls.append(None)
        return attend(q, k, v, scale)[0] * (2 if len(calls) == 4 else 1)

    [(_, answer)] = caught(attention, [SMALL._replace(batch=150, probe="quick", seed=3)], hint=False)
    assert answer.reading.fault == "repeat"


class _RoundsAgain(torch.autograd.Function):
    """As a backward pass does whose weights come from q.k in the input type."""

    @staticmethod
    def forward(context, raw, scale, dtype):
        context.factor = ((raw.to(dtype).float() - raw) * scale).exp().where(raw < -1000, 1)
        return raw.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None, None


@pytest.mark.parametrize("precision", ["fp16_fp32", "bf16"])
def test_exact_inputs_leave_a_backward_pass_no_rounding_of_its_own(precision):
    def attention(q, k, v, scale):
        return attend(q, k, v, scale, between=lambda raw: _RoundsAgain.apply(raw, scale, q.dtype))[0]

    case = SMALL._replace(precision=precision, probe="exact_scores", backward=True)
    [(_, answer)] = caught(attention, [case], hint=False)
    assert answer.reading.fault in ("dq", "dk")


@pytest.mark.parametrize("precision", ["fp16_fp32", "bf16"])
def test_exact_inputs_show_an_lse_that_is_saved_in_16_bits(precision):
    class SavesRoundedLse(torch.autograd.Function):
        @staticmethod
        def forward(context, scores, dtype):
            context.weights = (scores - scores.logsumexp(-1, keepdim=True).to(dtype)).exp()
            return scores.softmax(-1)

        @staticmethod
        def backward(context, gradient):
            weights = context.weights
            return weights * (gradient - (gradient * weights).sum(-1, keepdim=True)), None

    def attention(q, k, v, scale):
        return (SavesRoundedLse.apply(q.float() @ k.float().mT * scale, q.dtype) @ v.float()).to(q.dtype)

    case = SMALL._replace(precision=precision, probe="exact_scores", backward=True)
    [(_, answer)] = caught(attention, [case], hint=False)
    assert answer.reading.fault in ("dq", "dk")
