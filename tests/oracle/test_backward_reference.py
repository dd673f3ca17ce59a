"""The reference gradients against autograd in float64, and what they cost in memory."""

import math
from dataclasses import replace

import pytest
import torch
from in_process import failures
from torch.overrides import TorchFunctionMode
from zoo_backward_kernel import training

from fmha_harness import FmhaArgs
from fmha_harness.oracle import reference, sampling
from fmha_harness.oracle.backward.expected import expect_gradients
from fmha_harness.oracle.backward.upstream import draw_upstream
from fmha_harness.oracle.expected import expect
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.verify import rows_to_check


def case_of(queries, keys, **fields):
    sizes = {"seq_len_q": queries, "seq_len": keys, "min_seq_len": keys, "layout": "separate_q_k_v"}
    return FmhaArgs(**sizes | {"head_dim": 8, "batch": 1, "num_head": 2, "precision": "bf16"} | fields)


def prepared(case):
    problem = Subject(training()).problem(case)
    inputs = draw_inputs(problem, all_probes()["noise"])
    if case.dropout_p:
        [batch] = inputs.batches
        draws = torch.rand(*batch.q.shape[:3], case.seq_len, generator=torch.Generator().manual_seed(0))
        inputs = replace(
            inputs,
            batches=[replace(batch, kept=draws > case.dropout_p, kept_rows=torch.arange(draws.shape[2]))],
        )
    rows = rows_to_check(problem, inputs)
    expected = [expect(problem, *part, ()) for part in zip(inputs.batches, rows, strict=True)]
    return problem, inputs, expected, draw_upstream(problem, inputs, rows)


def assembled(problem, inputs, expected, upstream, field):
    [batch] = inputs.batches
    shapes = {
        "dQ": batch.q.shape,
        "dK": batch.k.shape,
        "dV": batch.v.shape,
        "dSinks": (1, problem.heads, 1, 1),
    }
    wholes = {name: torch.full(shape, math.nan, dtype=torch.float64) for name, shape in shapes.items()}
    for piece in expect_gradients(problem, inputs, expected, upstream):
        wholes[piece.name][piece.sequences, piece.heads][:, :, piece.positions] = getattr(piece, field)
    return wholes


@pytest.mark.parametrize("block_elements", [1 << 20, 1000, 100])
@pytest.mark.parametrize("dropout_p", [None, 0.25])
def test_the_reference_is_what_autograd_gives(monkeypatch, block_elements, dropout_p):
    monkeypatch.setitem(reference._BLOCK_ELEMENTS, "cpu", block_elements)
    features = {"causal": True, "softcap": 2.0, "alibi_non_causal": True, "sinks": True, "scale_bmm1": 0.7}
    case = case_of(13, 10, batch=2, num_head=6, num_kv_heads=2, head_dim_v=5, dropout_p=dropout_p, **features)
    problem, inputs, expected, upstream = prepared(case)
    [batch] = inputs.batches

    leaves = [t.double().requires_grad_() for t in (batch.q, batch.k, batch.v, batch.arguments["sinks"])]
    q, k, v, sinks = leaves
    ahead = torch.arange(10) - (torch.arange(13)[:, None] - 3)
    scores = 2 * torch.tanh(0.7 * q @ k.repeat_interleave(3, 1).mT / 2)
    scores = scores - batch.arguments["alibi_slopes"].double()[:, None, None] * ahead.abs()
    logits = torch.cat(
        [scores.masked_fill(ahead > 0, -math.inf), sinks[:, None, None].expand(2, 6, 13, 1)], -1
    )
    weights = logits.softmax(-1)[..., :-1]
    if dropout_p:
        weights = weights * batch.kept / 0.75
    out = weights @ v.repeat_interleave(3, 1)
    wanted = torch.autograd.grad(out, leaves, upstream[0].out.double())

    torch.testing.assert_close(expected[0].out, out, rtol=1e-11, atol=1e-13)
    found = assembled(problem, inputs, expected, upstream, "value")
    for ours, theirs in zip(found.values(), wanted, strict=True):
        torch.testing.assert_close(ours.view(theirs.shape), theirs, rtol=1e-11, atol=1e-13)


def test_the_bound_is_zero_for_empty_rows_and_unseen_keys_only():
    bounds = assembled(*prepared(case_of(9, 5, causal=True)), "bound")
    assert torch.equal(bounds["dQ"] > 0, (torch.arange(9) >= 4)[:, None].expand(1, 2, 9, 8))
    bounds = assembled(*prepared(case_of(2, 9, window=(1, 0))), "bound")
    for name in ("dK", "dV"):
        assert torch.equal(bounds[name] > 0, (torch.arange(9) >= 6)[:, None].expand(1, 2, 9, 8))


@pytest.mark.parametrize(("precision", "share"), [("bf16", 0.2), ("fp16_fp32", 0.025), ("fp32", 1e-4)])
def test_the_bound_is_a_small_share_of_the_gradient(precision, share):
    parts = prepared(case_of(96, 96, head_dim=64, precision=precision))
    values, bounds = assembled(*parts, "value"), assembled(*parts, "bound")
    for name in ("dQ", "dK", "dV"):
        assert bounds[name].mean() < share * values[name].square().mean().sqrt()


def test_no_tensor_holds_all_scores(monkeypatch):
    monkeypatch.setitem(reference._BLOCK_ELEMENTS, "cpu", 1 << 14)
    parts, sizes = prepared(case_of(400, 400, num_head=1)), []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend([result.numel()] if isinstance(result, torch.Tensor) else [])
            return result

    with Watch():
        assert len(list(expect_gradients(*parts))) > 3
    assert max(sizes) <= 1 << 14


def test_with_sampled_rows_every_key_is_still_checked(monkeypatch):
    monkeypatch.setitem(sampling.WORK_BUDGET, "cpu", 1 << 20)
    case = case_of(200, 200, causal=True, backward=True, probe="noise", head_dim=64, precision="fp32")
    assert len(prepared(case)[2][0].rows) < 50
    assert not list(failures(training(), [case, case._replace(dropout_p=0.5)]))
    [(_, answer)] = failures(training("last_query_tile_skipped"), [case])
    assert "dk, on the inputs of the probe" in answer.stdout


def test_rows_that_were_sent_zeros_must_get_zeros(monkeypatch):
    monkeypatch.setitem(sampling.WORK_BUDGET, "cpu", 1 << 20)
    correct = training()

    def attention(q, k, v):
        q = q.view_as(q)
        q.register_hook(lambda dq: dq + 1e-30)
        return correct(q, k, v, 8**-0.5)

    [(_, answer)] = failures(attention, [case_of(200, 200, backward=True, probe="noise")])
    assert "but should be 0: dO is 0 in that row" in answer.stdout
