"""What the unused slots of a cache hold: NaN, or huge values for a kernel that declares `finite_padding`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fmha_harness.attention.format import Format
from fmha_harness.attention.formats import kv_format
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.memory import POISON_BITS, bits
from fmha_harness.oracle.problem import Problem

_HUGE = 2.0**40
"""A weight of 1e-12 on this shows. It is not the largest number, since a correct kernel's scores must stay
finite in fp32, and an exp that stops at 2^-127 must still count as 0."""


def padding_bits(problem: Problem, batches: Sequence[Batch]) -> dict[str, int]:
    """The bits of each element of an unused slot, for `k` and for `v`."""
    if not problem.claims.declares("finite_padding"):
        return {"k": POISON_BITS, "v": POISON_BITS}
    stored = kv_format(problem.case)
    value = min(_HUGE, problem.arithmetic.accumulator.largest)
    key = min(value, _largest_key(problem, batches)) if stored.bits > 8 else value
    return {"k": _encoded(key, stored), "v": _encoded(value, stored)}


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


def _encoded(value: float, format: Format) -> int:
    """Encoding saturates."""
    return int(bits(format.encode(torch.full((format.packing,), value)))[0])
