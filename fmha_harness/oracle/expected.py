"""The reference and its bound, put together for the rows that are checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from fmha_harness.oracle.bound import bound
from fmha_harness.oracle.comparison import Allowed, Output
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, blocks

_MOST_UNEVENNESS = 8
"""Equal weights have 1, and scores of deviation s have exp(s^2)."""
_ENOUGH_ROWS = 4


@dataclass(frozen=True)
class Expected(Allowed):
    """For one group, or one block of it. All but `rows` are [batch, heads, checked row, dv or 1]."""

    drift: Tensor
    concentration: Tensor
    """The sum of the squared weights: 1 where one key has them all."""
    rows: Tensor

    def counts_each_key(self) -> bool:
        """For a V of noise: whether one key more or less would break the bound, in rows enough to rely on."""
        length = partial(torch.linalg.vector_norm, dim=-1, keepdim=True)
        of_one_key = length(self.out) / (self.keys_seen * self.concentration.sqrt())
        is_even = self.concentration * self.keys_seen < _MOST_UNEVENNESS
        keys = self.keys_seen * (is_even & (of_one_key > 2 * length(self.bound)))
        return bool(keys.count_nonzero() >= _ENOUGH_ROWS and 3 * keys.sum() >= self.keys_seen.sum())


_PARTS = [field.name for field in fields(Expected)][:-1]


def expect(problem: Problem, batch: Batch, rows: Tensor, found: Sequence[Output] | None) -> Expected:
    """`found` has the kernel's results in these rows. With None, the bound holds for any result."""
    shape = (len(batch.q), problem.heads, len(rows))
    widths = [problem.dv if name in ("out", "bound", "worst_bound") else 1 for name in _PARTS]
    parts = [rows.new_empty(*shape, width, dtype=torch.float64) for width in widths]
    expected = Expected(**dict(zip(_PARTS, parts, strict=True)), rows=rows)
    for block in blocks(problem, batch, rows):
        part = expect_block(problem, block, found and [output.at(block.index) for output in found])
        for name in _PARTS:
            getattr(expected, name)[block.index] = getattr(part, name)
    if batch.nan_rows is not None:
        spoilt = batch.nan_rows[rows] & (expected.keys_seen > 0)
        expected.out.masked_fill_(spoilt, math.nan)
        expected.lse.masked_fill_(spoilt, math.nan)
    return expected


def expect_block(problem: Problem, block: Block, found: Sequence[Output] | None) -> Expected:
    limits = bound(problem, block, found)
    # `-epsilon 0` asks for no error at all. No other epsilon means anything: the bound is derived.
    out_bound = torch.zeros_like(limits.out) if problem.case.epsilon == 0 else limits.out
    concentration = torch.linalg.vector_norm(block.weights, dim=-1, keepdim=True).square()

    def by_head(part: Tensor) -> Tensor:
        return part.expand(*block.lse.shape[:-1], -1).flatten(1, 2)

    return Expected(
        out=by_head(block.out),
        bound=by_head(out_bound),
        worst_bound=by_head(limits.worst_out),
        denominator=by_head(limits.denominator),
        lse=by_head(block.lse),
        lse_bound=by_head(limits.lse),
        keys_seen=by_head(block.keys_seen),
        drift=by_head(limits.drift),
        concentration=by_head(concentration),
        rows=block.tile.rows,
    )
