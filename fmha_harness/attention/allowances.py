"""Arithmetic beyond the default, which a kernel declares by name.

Each adds a term to the bound of oracle/bound.py, in whose notation they are:

narrow_partials   u * sum(p |v|) in the worst case, else u * (1.25 |o| + z * sqrt(sum p^2 v^2)), which hold
                  for any way to split the keys.
approximate_tanh  A relative error of 2^-10.987 in each tanh.
tf32              A truncation of 2^-10 in each operand of both matmuls.
split_scale       2u in each product of q.k, unless the root is a power of two. The root itself must not be
                  rounded.
narrow_scores     2u |score|, and 3u for each later step. A row of equal scores stays equal, which is how
                  the shift probes still catch faults of range.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fmha_harness.attention.precision.formats import Format

_TF32_ROUNDOFF = 2.0**-10
"""Ten bits are kept, and tensor cores cut the rest off."""
_TANH_ROUNDOFF = 2.0**-10.987
"""Of PTX's tanh.approx.f32."""


class Allowance(NamedTuple):
    meaning: str
    terms: Callable[[Format, float], dict[str, float]]
    """From the input type and the scale: what it adds to the oracle's `Arithmetic`."""
    implied_by: str | None = None
    """The level that covers it."""


def _split_scale(format: Format, scale: float) -> dict[str, float]:
    is_exact = math.frexp(math.sqrt(abs(scale)))[0] in (0, 0.5)
    return {} if is_exact else {"operands": 2 * format.roundoff}


def _tf32(format: Format, scale: float) -> dict[str, float]:
    if format.bits < 32:  # such inputs lose nothing, but the weights do
        return {"truncation": _TF32_ROUNDOFF / 2}
    return {"operands": 2 * _TF32_ROUNDOFF, "scores": _TF32_ROUNDOFF, "truncation": _TF32_ROUNDOFF}


def _narrow(term: str) -> Callable[[Format, float], dict[str, float]]:
    return lambda format, scale: {term: format.roundoff} if format.bits == 16 else {}


ALLOWANCES = {
    "narrow_partials": Allowance(
        "split-KV partial outputs are rounded to the input type", _narrow("partials")
    ),
    "approximate_tanh": Allowance(
        "tanh is the hardware's, good to 11 bits", lambda format, scale: {"tanh": _TANH_ROUNDOFF}, "O2"
    ),
    "tf32": Allowance("fp32 matmuls keep 10 bits of their operands", _tf32),
    "split_scale": Allowance(
        "the scale's root is put on both q and k, and each is rounded to the input type",
        _split_scale,
    ),
    "narrow_scores": Allowance("the scores are rounded to the input type", _narrow("scores"), "O2"),
}
"""Those that excuse the least come first."""
