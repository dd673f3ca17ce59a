"""dO and dLSE, the gradients that are sent back through the kernel.

dO's elements are between 0.5 and 1 in size, times a power of two that keeps dP and the gradients in range.
Where only some rows get a reference, dO is 0 in the others: every key is then still checked, and those rows'
dQ must be 0. dLSE is about as large as dP, against which it counts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem


class Upstream(NamedTuple):
    out: Tensor
    """[batch, heads, queries, dv]"""
    lse: Tensor | None
    """[batch, heads, queries, 1]"""


def draw_upstream(problem: Problem, inputs: Inputs, rows: list[Tensor]) -> list[Upstream]:
    """For each group. Rows without a reference get zeros. They then add nothing to dK and dV, so that every
    key has one."""
    generator = torch.Generator(problem.oracle_device).manual_seed(inputs.seed + 1)
    sends_lse = problem.case.save_softmax and problem.claims.declares("differentiable_lse") is not False
    upstream = []
    for group, batch, sent in zip(problem.groups, inputs.batches, rows, strict=True):
        draw, gain = Draw(problem, group, generator), _gain(problem, batch, len(sent))
        d_out = _drawn(draw, sent, problem.dv, gain, same_sign=inputs.probe.tests_bias)
        d_lse = None
        if sends_lse:
            size = float(vector_norm(batch.v, dim=-1, dtype=torch.float64).mean()) if group.keys else 0.0
            d_lse = _drawn(draw, sent, 1, gain * size / 2, same_sign=inputs.probe.tests_bias)
        upstream.append(Upstream(d_out.to(problem.format.dtype), d_lse))
    return upstream


def _drawn(draw: Draw, rows: Tensor, width: int, size: float, *, same_sign: bool) -> Tensor:
    """Like V, it keeps its sign along the summed axis where a narrow sum is to be exposed."""
    shape = (*draw.q_shape[:2], len(rows), width)
    signs = draw.signs((shape[0], 1, 1, width) if same_sign else shape)
    values = draw.uniform(shape, 0.5, 1).mul_(signs * size)
    return draw.zeros((*draw.q_shape[:3], width)).index_copy_(2, rows, values)


def _gain(problem: Problem, batch: Batch, rows: int) -> float:
    """The largest power of two, up to 1, at which dP, dS and the gradients all stay in range."""
    q, k, v = (max(map(abs, map(float, t.aminmax()))) if t.numel() else 0.0 for t in batch.fed)
    terms = rows * problem.heads // problem.kv_heads
    through_scores = v * math.sqrt(problem.dv) * max(1, abs(problem.scale)) * max(1, k, q * math.sqrt(terms))
    largest = 4 * max(through_scores, terms, 1) / problem.keep_rate
    room = min(problem.arithmetic.output.largest, problem.arithmetic.accumulator.largest)
    return 2.0 ** min(0, math.floor(math.log2(room / largest)))
