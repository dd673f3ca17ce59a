"""How other suites judge an output: one call on contiguous, zero-padded tensors, and no other check."""

from functools import partial

import torch

from fmha_harness.oracle.layouts import unpack
from fmha_harness.oracle.probes import Probe, Values, all_probes
from fmha_harness.oracle.trial import Trial


def small_integers(draw):
    q, k, v = (
        draw.integers(s, n) - n // 2 for s, n in ((draw.q_shape, 5), (draw.k_shape, 3), (draw.v_shape, 5))
    )
    return Values(q, k, v / 8)


def one_epsilon(problem, found, wanted, baseline):
    epsilon = 0.025 if problem.precision == "bf16" else 0.015
    error, size = (found - wanted).abs(), found.abs() + wanted.abs()
    return not (error.where(size <= epsilon, error / size) > epsilon).any() and not found.isnan().any()


def allclose(problem, found, wanted, baseline):
    tolerance = {"bf16": 2e-2, "fp32": 1e-4}.get(problem.precision, 4e-3)
    return torch.allclose(found, wanted, tolerance, tolerance)


def twice_the_baseline(problem, found, wanted, baseline):
    floor = 2 * problem.format.roundoff * wanted.abs().max()
    return bool((found - wanted).abs().max() <= 2 * (baseline() - wanted).abs().max() + floor)


def plain_low_precision(problem, batch, rows):
    """Attention with every step in the input type."""
    tile, dtype = batch.tile(problem, rows), batch.q.dtype
    k, v = (tensor[:, :, None].float() for tensor in (batch.k, batch.v))
    scores = ((batch.q[:, :, rows] * problem.scale).float().unflatten(1, (problem.kv_heads, -1)) @ k.mT).to(
        dtype
    )
    scores = tile.scored(scores).to(dtype).where(tile.visible(), -torch.inf)
    scores = torch.cat([scores, tile.extra_logit().to(dtype).expand(*scores.shape[:4], 1)], -1)
    return (scores.softmax(-1).nan_to_num(0)[..., :-1].float() @ v).to(dtype).flatten(1, 2).double()


METHODS = {
    "small integers, one epsilon": (Probe(name="integers", build=small_integers, order=0), one_epsilon),
    "randn, allclose": (all_probes()["noise"], allclose),
    "twice the baseline's error": (all_probes()["noise"], twice_the_baseline),
}


def outputs_without_guards(subject, problem, inputs):
    """One call on contiguous tensors, with zeros where the oracle has poison."""
    outputs, trial = [], Trial(subject, problem, inputs)
    for call in trial.calls:
        for guarded in call._guarded.values():
            if guarded.view.is_floating_point():
                guarded._buffer.view(guarded.view.dtype).nan_to_num_(0)
        own = [batch.q for batch in call.batches]
        outputs += unpack(call.split(trial.launch(call))[0].double(), own, call.q_layout)
    return outputs


def accepts(method, problem, inputs, found, expected):
    return all(
        METHODS[method][1](
            problem, out[:, :, want.rows], want.out, partial(plain_low_precision, problem, batch, want.rows)
        )
        for out, want, batch in zip(found, expected, inputs.batches, strict=True)
        if out.numel()
    )
