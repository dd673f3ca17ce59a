"""dO, the gradient that is sent back through the kernel.

Its elements are between 0.5 and 1 in size, times a power of two that keeps dP and the gradients in range.
Where only some rows get a reference, dO is 0 in the others: every key is then still checked, and those rows'
dQ must be 0.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem


def draw_upstream(problem: Problem, inputs: Inputs, rows: list[Tensor]) -> list[Tensor]:
    """For each group, [batch, heads, queries, dv].

    Rows without a reference get zeros. They then add nothing to dK and dV, so that every key has one.
    """
    generator = torch.Generator(problem.oracle_device).manual_seed(inputs.seed + 1)
    upstream = []
    for group, batch, sent in zip(problem.groups, inputs.batches, rows, strict=True):
        draw, shape = Draw(problem, group, generator), (group.sequences, problem.heads, len(sent), problem.dv)
        # Like V, dO keeps its sign along the summed axis where a narrow sum is to be exposed.
        signs = draw.signs((group.sequences, 1, 1, problem.dv) if inputs.probe.tests_bias else shape)
        values = draw.uniform(shape, 0.5, 1).mul_(signs * _gain(problem, batch, len(sent)))
        whole = values.new_zeros((*draw.q_shape[:3], problem.dv), dtype=problem.format.dtype)
        upstream.append(whole.index_copy_(2, sent, values.to(whole.dtype)))
    return upstream


def _gain(problem: Problem, batch: Batch, rows: int) -> float:
    """The largest power of two, up to 1, at which dP, dS and the gradients all stay in range."""
    q, k, v = (max(map(abs, map(float, t.aminmax()))) if t.numel() else 0.0 for t in batch.fed)
    terms = rows * problem.heads // problem.kv_heads
    through_scores = v * math.sqrt(problem.dv) * max(1, abs(problem.scale)) * max(1, k, q * math.sqrt(terms))
    largest = 4 * max(through_scores, terms, 1) / problem.keep_rate
    room = min(problem.arithmetic.output.largest, problem.arithmetic.accumulator.largest)
    return 2.0 ** min(0, math.floor(math.log2(room / largest)))
