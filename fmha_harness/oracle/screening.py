"""Where a case has too many rows for the float64 bound, checks the rest in fp32 and picks those that need it.

Every row is computed in fp32, and held to a rough limit that is meant to lie below its true bound. That gives
no verdict: a row past the limit then gets the float64 reference and its own bound, as a sampled row does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmha_harness.attention.formats import FP32
from fmha_harness.oracle.comparison import Output, excess, lse_excess
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import blocks
from fmha_harness.oracle.sampling import work

SCREEN_BUDGET = {"cpu": 1 << 35, "cuda": 1 << 43}
"""For one probe, in the units of `sampling.work`. Either takes a second or two."""
_DEVIATIONS = 3.0
"""Standard deviations of rounding error. The float64 bound allows about 4, so this is stricter."""


def can_screen(problem: Problem, batch: Batch) -> bool:
    has_whole_mask = batch.kept_rows is None or len(batch.kept_rows) == batch.group.queries
    return has_whole_mask and work(problem) <= SCREEN_BUDGET[problem.oracle_device.type]


def suspect_rows(problem: Problem, batch: Batch, found: Sequence[Output], checked: Tensor) -> Tensor:
    """The rows outside `checked` in which one of the results looks wrong, the worst first."""
    is_open = torch.ones(batch.group.queries, dtype=torch.bool, device=checked.device)
    rows = is_open.index_fill_(0, checked, False).nonzero()[:, 0]
    if not len(rows):
        return rows
    arithmetic, keys = problem.arithmetic, batch.group.keys
    u_weights = arithmetic.weight_roundoff + arithmetic.sum_roundoff * (4 + math.sqrt(keys))
    u_weights += arithmetic.scores + arithmetic.partials + arithmetic.operand_roundoff
    typical_v = torch.linalg.vector_norm(batch.v.float(), dim=2)[:, :, None, None] / math.sqrt(max(keys, 1))
    margins = rows.new_zeros(len(rows), dtype=torch.float32)
    for block in blocks(problem, batch, rows, dtype=torch.float32):
        sequences, heads, span = block.index
        u = (block.lse_size + 2).mul_(4 * FP32.roundoff).add_(u_weights).float()
        rounding_noise = (
            torch.linalg.vector_norm(block.weights, dim=-1, keepdim=True).mul_(u * _DEVIATIONS).float()
        )
        wanted, lse = block.out.float(), block.lse
        limit = wanted.abs().mul_(u + arithmetic.output.roundoff).add_(arithmetic.output.tiny)
        limit.addcmul_(rounding_noise, typical_v[sequences, block.tile.kv_heads]).mul_(rounding_noise > 0)
        if batch.nan_rows is not None:
            spoilt = batch.nan_rows[block.tile.rows] & (block.keys_seen > 0)
            wanted, lse = wanted.masked_fill(spoilt, math.nan), lse.masked_fill(spoilt, math.nan)
        for output in found:
            out, sums = output.at((sequences, heads)).of_rows(block.tile.rows)
            ratio = excess(out.unflatten(1, wanted.shape[1:3]), wanted, limit).amax(-1, keepdim=True)
            if sums is not None:
                sums = sums.unflatten(1, wanted.shape[1:3])
                ratio = ratio.maximum(lse_excess(sums, lse, u, block.keys_seen))
            margins[span] = margins[span].maximum(ratio.amax((0, 1, 2, 4)))
    return rows[margins.argsort(descending=True, stable=True)[: int((margins > 1).sum())]]
