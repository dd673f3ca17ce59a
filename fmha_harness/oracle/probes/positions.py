"""Position-coded V: the output spells which keys were seen, and with what weight."""

import torch
from torch import Tensor

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.rounding import most_exact_significand


def _flat(draw: Draw) -> Values:
    """Q = 0, so each channel counts its visible keys. V is large, so that a 16-bit sum overflows."""
    v = draw.coded_values(draw.indices(draw.group.keys), draw.loudest_value)
    return Values(draw.zeros(draw.q_shape), draw.normal(draw.k_shape), v)


def _edges(draw: Draw) -> Values:
    """Each row favours the keys just inside and outside its mask, so one key counts among thousands."""
    (_, queries, keys), d = draw.group, draw.problem.d
    rows, key = draw.indices(queries), draw.indices(keys)
    first, last = (edge[:, 0] for edge in draw.tile(rows).span())
    targets = torch.stack([first - 1, first, last, last + 1, draw.integers((queries,), keys)], 1)
    q = draw.zeros(draw.q_shape[2:]).scatter_(1, targets % d, 8 * draw.unit)
    k = draw.zeros(draw.k_shape[2:]).scatter_(1, key[:, None] % d, 1.0)
    return Values(q.expand(draw.q_shape), k.expand(draw.k_shape), draw.coded_values(key // d + key % d, 1.0))


def _weights(draw: Draw) -> Values:
    """Each channel shows a single key's weight, over scores some 10 apart. Exposes an inexact exp."""
    q, k = draw.zeros(draw.q_shape), draw.zeros(draw.k_shape)
    used = min(draw.problem.d, 2)  # a second, finer channel makes scores that 16 bits can't hold
    q[..., -1] = draw.by_row([draw.unit, -draw.unit, 2 * draw.unit])
    q[..., -used] = q[..., -1]
    k[..., -used] = draw.uniform(draw.k_shape[:3], -0.1, 0.1)
    k[..., -1] = draw.uniform(draw.k_shape[:3], -6, 6)
    return Values(q, k, _one_key_for_each_channel(draw))


def _exact(draw: Draw) -> Values:
    """Likewise, from values that the kernel's allowances hardly change. Exposes a wrong constant."""
    q, k = draw.zeros(draw.q_shape), draw.zeros(draw.k_shape)
    q[..., -1] = draw.by_row([draw.unit, draw.unit / 2])
    levels = k.new_tensor([0, 0, -1, -2, -4, -8, -16, -32])
    unit_of_k = most_exact_significand(draw.problem.arithmetic.operands)
    k[..., -1] = levels[draw.integers(draw.k_shape[:3], len(levels))] * unit_of_k
    return Values(q, k, _one_key_for_each_channel(draw))


def _one_key_for_each_channel(draw: Draw) -> Tensor:
    (batch, queries, keys), v = draw.group, draw.zeros(draw.v_shape)
    if keys:
        # Half of the keys are near the end, which is all that a short window over a long cache sees.
        back = draw.integers((batch, draw.problem.kv_heads, 1, draw.problem.dv), keys)
        back[..., ::2] %= queries + 16
        v.scatter_(2, keys - 1 - back, min(draw.loudest_value, 1024.0))
    return v


def _rounds_operands_or_scores(problem: Problem) -> bool:
    return bool(problem.arithmetic.operands or problem.arithmetic.scores)


FLAT = Probe(name="flat", build=_flat, order=10, exact_q=True, coded=True)
EDGES = Probe(
    name="edges",
    build=_edges,
    order=20,
    exact_q=True,
    coded=True,
    always=True,
    singles_out_keys=True,
    gradients=True,
)
WEIGHTS = Probe(name="weights", build=_weights, order=35, exact_q=True, coded=True)
EXACT = Probe(
    name="exact", build=_exact, order=36, exact_q=True, coded=True, applies=_rounds_operands_or_scores
)
