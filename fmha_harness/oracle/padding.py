"""What the unused slots of a cache hold: NaN, or huge values for a kernel that declares `finite_padding`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.memory import bits
from fmha_harness.oracle.problem import Problem

_HUGE = 2.0**40
"""A weight of 1e-12 on this shows. It is not the largest number, since a correct kernel's scores must stay
finite in fp32, and an exp that stops at 2^-127 must still count as 0."""


def finite_padding(problem: Problem, batches: Sequence[Batch], name: str) -> dict[str, Tensor]:
    """The bits of an unused slot of `k` or `v`, and of its scales, for one head. Empty where they are NaN."""
    if not problem.claims.declares("finite_padding"):
        return {}
    format, value = problem.cache_format, min(_HUGE, problem.arithmetic.accumulator.largest)
    if not (format and format.largest):  # or it saturates
        value = min(value, _largest_key(problem, batches)) if name == "k" else value
        value = (
            min(value, problem.format.largest / 4) if format else value
        )  # a kernel may decode to that type
    row = torch.full((problem.d if name == "k" else problem.dv,), value, device=problem.oracle_device)
    if not format:
        return {name: bits(problem.format.encode(row))}
    data, block_scales = format.store(row)
    parts = {name: data, f"{name}_block_scales": block_scales}
    if problem.kv_scales == "token":
        scales = [torch.as_tensor(batch.scales["qkv".index(name)]).flatten() for batch in batches]
        parts[f"{name}_scale"] = torch.cat([*scales, row.new_zeros(1)]).amax()[None]
    return {part: bits(values) for part, values in parts.items() if values is not None}


def _largest_key(problem: Problem, batches: Sequence[Batch]) -> float:
    """A kernel that may hold its scores in 16 bits, and adds its mask to them, needs them finite there."""
    arithmetic = problem.arithmetic
    holders = [arithmetic.accumulator, arithmetic.softmax]
    if arithmetic.scores:
        holders.append(problem.format)
    room = min(holder.largest for holder in holders) / 4
    rows = [batch.q.float().abs().sum(-1) for batch in batches if batch.q.numel()]
    gain = max((float(sums.max()) for sums in rows), default=0.0) * max(1.0, abs(problem.scale))
    return room / gain if gain else math.inf
