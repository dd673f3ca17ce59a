"""Whether a dropout mask could have come from independent draws at the right rate.

The rate is held to Bernstein's inequality, over all visible weights of the checked rows. The mask's
correlation with itself, at every shift of sequence, head, row and key, is held to Azuma's. A mask above 2^22
elements loses its last rows and keys for that, never its heads. Each check fails a fair mask with a
probability below FALSE_ALARM.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from fmha_harness.oracle.bound import FALSE_ALARM
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.problem import Problem

_RATE_STEP = 1 / 256
"""Kernels compare a random byte with a threshold, so their rate is only this exact."""
_MOST_TRANSFORMED = 1 << 22
_AXES = ("sequence", "head", "row", "key")


def check_randomness(problem: Problem, kept: list[Tensor], visible: list[Tensor], evidence: Evidence) -> None:
    """`kept` is [batch, heads, row, key] for each group, and `visible` is [row, key]."""
    rate = 1 - problem.keep_rate
    draws = sum(len(mask) * problem.heads * int(seen.sum()) for mask, seen in zip(kept, visible, strict=True))
    if not draws:
        return
    evidence.dropped = (draws - sum(int(mask.count_nonzero()) for mask in kept), draws)
    _check_rate(rate, *evidence.dropped)
    _check_independence(rate, *_side_by_side(kept, visible))


def _check_rate(rate: float, dropped: int, draws: int) -> None:
    """By Bernstein's inequality."""
    level, variance = math.log(2 / FALSE_ALARM), rate * (1 - rate) + _RATE_STEP
    allowed = _RATE_STEP + math.sqrt(2 * variance * level / draws) + 2 * level / (3 * draws)
    if abs(dropped / draws - rate) > allowed:
        raise Fault(
            "dropout",
            f"it dropped {dropped} of {draws} weights, a rate of {dropped / draws:.4f}, "
            f"but the rate should be {rate:.4g} +- {allowed:.2g}",
        )


def _side_by_side(kept: list[Tensor], visible: list[Tensor]) -> tuple[Tensor, Tensor]:
    """All groups in one box, and where it holds a draw. A large one loses rows and keys, never heads."""
    shape = [sum(map(len, kept)), *(max(mask.shape[axis] for mask in kept) for axis in (1, 2, 3))]
    while math.prod(shape) > _MOST_TRANSFORMED and max(shape[2:]) > 1:
        longer = 2 + (shape[3] > shape[2])
        shape[longer] = (shape[longer] + 1) // 2
    box, known = kept[0].new_zeros(shape), kept[0].new_zeros(shape)
    sizes = list(map(len, kept))
    for mask, seen, *targets in zip(kept, visible, box.split(sizes), known.split(sizes), strict=True):
        rows, keys = min(shape[2], seen.shape[0]), min(shape[3], seen.shape[1])
        for target, source in zip(targets, (mask, seen), strict=True):
            target[..., :rows, :keys] = source[..., :rows, :keys]
    return box, known


def _check_independence(rate: float, kept: Tensor, known: Tensor) -> None:
    """The mask's correlation with itself at every shift, over all four axes at once.

    A shift links the draws in cycles. Without one link of each they are paths, whose products form a
    martingale, and the links left out are independent. So twice Azuma's bound holds for the sum.
    """
    known = known.double()
    products = _at_every_shift((kept.double() - (1 - rate)) * known)
    pairs = (_at_every_shift(known[:, :1]).round_() * kept.shape[1]).expand(kept.shape)  # alike in all heads
    level = math.log(4 * kept.numel() / FALSE_ALARM)
    allowed = 2 * (max(rate, 1 - rate) + _RATE_STEP) * (pairs.clamp(min=1) * level / 2).sqrt()
    excess = (products.abs() / (allowed + pairs * _RATE_STEP**2)).flatten()
    excess[0] = 0  # no shift
    if excess.max() <= 1:
        return
    worst = int(excess.argmax())
    shifts = zip(_AXES, np.unravel_index(worst, kept.shape), kept.shape, strict=True)
    apart = [f"{axis} {by if by <= size // 2 else by - size:+}" for axis, by, size in shifts if by]
    count = float(pairs.flatten()[worst])
    correlation = float(products.flatten()[worst]) / (count * rate * (1 - rate))
    raise Fault(
        "dropout",
        f"its mask is not independent: shifted by {', '.join(apart)}, it has a correlation of "
        f"{correlation:.2f} with itself, over {count:.0f} pairs",
    )


def _at_every_shift(values: Tensor) -> Tensor:
    """By numpy: on a CPU, torch's `irfftn` overruns the heap for some shapes, and a later call crashes."""
    power = np.abs(np.fft.rfftn(values.cpu().numpy())) ** 2
    return torch.from_numpy(np.fft.irfftn(power, values.shape, range(values.dim())))
