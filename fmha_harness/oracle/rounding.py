"""What a rounding does to given values, and values that it hardly changes."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
from torch import Tensor

from fmha_harness.attention.allowances import Rounding

HEADROOM = 1.25
"""On errors that a correct kernel makes in full. They then give a margin of 0.8, not 1."""
_LEAST_SHARE = 1 / 64
"""Of a rounding's largest error, so much is granted even on exact values."""
_NEARLY_WHOLE = 2.0**-10
"""A product that a kernel forms in fp32 may fall just below a number that is this share of a step away."""


def relative_errors(values: Tensor, rounding: Rounding) -> Tensor:
    """For each element of a float64 tensor, the most that the rounding changes it by, under any factor."""
    factors = values.new_tensor(rounding.factors).view(-1, *[1] * values.dim())
    steps = torch.frexp(values * factors).mantissa.abs_().clamp_(min=0.5).div_(rounding.roundoff)
    lost = steps.frac()
    if rounding.truncates:
        is_inexact = (torch.frexp(factors).mantissa.abs() > 0.5) & (values != 0)
        lost.masked_fill_(is_inexact & (lost < _NEARLY_WHOLE), 1)
    else:
        lost = lost.minimum(1 - lost)
    return lost.div_(steps).amax(0)


def roundoff_by_row(values: Tensor, rounding: Rounding) -> Tensor:
    """[..., 1], in fp32: the relative error to allow in each element along the last axis."""
    errors = relative_errors(values.double(), rounding).amax(-1, keepdim=True).float()
    return errors.mul_(HEADROOM).clamp_(rounding.largest * _LEAST_SHARE, rounding.largest)


@lru_cache(maxsize=256)
def most_exact_significand(roundings: tuple[Rounding, ...]) -> float:
    """The number from 1 up to 2 that the coarsest of the formats holds, and that these change the least."""
    coarse = [rounding for rounding in roundings if rounding.roundoff > 2.0**-24]
    if not coarse:
        return 1.0
    step = 2 * max(rounding.roundoff for rounding in coarse)
    candidates = torch.arange(1, 2, step, dtype=torch.float64, device="cpu")
    errors = torch.stack([relative_errors(candidates, rounding) for rounding in coarse]).sum(0)
    return float(candidates[errors.argmin()])


def relative_error(value: float, roundoff: float) -> float:
    """Of rounding one number to nearest."""
    steps = abs(math.frexp(value)[0]) / roundoff
    return abs(round(steps) - steps) / steps if steps else 0.0
