"""The reference and its bound, put together for the rows that are checked."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fmha_harness.cases.geometry import Group
from fmha_harness.oracle.bound import bound
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import blocks
from fmha_harness.oracle.sampling import sample_rows

_MOST_UNEVENNESS = 8
"""Equal weights have 1, and scores of deviation s have exp(s^2)."""
_ENOUGH_ROWS = 4


@dataclass(frozen=True)
class Expected:
    """For one group. All but `rows` are [batch, heads, checked row, dv or 1], in float64."""

    rows: Tensor
    out: Tensor
    bound: Tensor
    lse: Tensor
    lse_bound: Tensor
    drift: Tensor
    concentration: Tensor
    """The sum of the squared weights: 1 where one key has them all."""
    keys_seen: Tensor
    denominator: Tensor

    def counts_each_key(self) -> bool:
        """For a V of noise: whether one key more or less would break the bound, in rows enough to rely on."""
        length = partial(torch.linalg.vector_norm, dim=-1, keepdim=True)
        of_one_key = length(self.out) / (self.keys_seen * self.concentration.sqrt())
        is_even = self.concentration * self.keys_seen < _MOST_UNEVENNESS
        keys = self.keys_seen * (is_even & (of_one_key > 2 * length(self.bound)))
        return bool(keys.count_nonzero() >= _ENOUGH_ROWS and 3 * keys.sum() >= self.keys_seen.sum())


def expect(problem: Problem, inputs: Inputs) -> list[Expected]:
    rows = [sample_rows(problem, group, inputs.seed) for group in problem.groups]
    checked = sum(group.sequences * len(some) for group, some in zip(problem.groups, rows, strict=True))
    elements = checked * problem.heads * problem.dv
    return [
        _expect(problem, inputs, *parts, elements)
        for parts in zip(problem.groups, inputs.batches, rows, strict=True)
    ]


def _expect(
    problem: Problem, inputs: Inputs, group: Group, batch: Batch, rows: Tensor, elements: int
) -> Expected:
    shape = (group.sequences, problem.kv_heads, problem.heads // problem.kv_heads, len(rows))
    widths = (problem.dv, problem.dv, 1, 1, 1, 1, 1, 1)
    wholes = [torch.empty(*shape, width, dtype=torch.float64, device=rows.device) for width in widths]
    for block in blocks(problem, batch, rows):
        limits = bound(problem, inputs, batch, block, elements)
        concentration = torch.linalg.vector_norm(block.weights, dim=-1, keepdim=True).square()
        parts = (
            block.out,
            limits.out,
            block.lse,
            limits.lse,
            limits.drift,
            concentration,
            block.keys_seen,
            limits.denominator,
        )
        index = (block.tile.sequences, block.tile.kv_heads, slice(None), block.index[2])
        for whole, part in zip(wholes, parts, strict=True):
            whole[index] = part
    expected = Expected(rows, *(whole.flatten(1, 2) for whole in wholes))
    if batch.nan_rows is not None:
        spoilt = batch.nan_rows[rows] & (expected.keys_seen > 0)
        expected.out.masked_fill_(spoilt, math.nan)
        expected.lse.masked_fill_(spoilt, math.nan)
    return expected
