"""Arithmetic beyond the default, which a kernel declares by name.

Each adds terms to the bound of oracle/bound.py, in whose notation they are:

narrow_partials   u times the sizes of the partial outputs, for any way to split the keys. For gradients,
                  see oracle/backward/bound.py.
approximate_tanh  A relative error of 2^-10.987 in each tanh.
tf32              A truncation of up to 2^-10 in each operand of both matmuls.
split_scale       u in each of q and k, after each is multiplied by sqrt(scale). That must not be rounded.
narrow_scores     2u |score|, and 3u for each later step. A row of equal scores stays equal, which is how
                  the shift probes still catch faults of range.

A rounding of q, k, v or the scores counts only as far as it changes the values at hand. The probe `exact`
has values that it hardly changes, so an allowance does not hide a wrong constant of the same size.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from fmha_harness.attention.format import Format

LOG2_E = math.log2(math.e)
_TF32_ROUNDOFF = 2.0**-11
"""Ten bits are kept. Tensor cores cut the rest off, which loses up to twice this."""
_TANH_ROUNDOFF = 2.0**-10.987
"""Of PTX's tanh.approx.f32."""


class Rounding(NamedTuple):
    """A rounding that a kernel may apply to a tensor."""

    roundoff: float
    """Of the format, when rounding to nearest."""
    factors: tuple[float, ...] = (1.0,)
    """The kernel may first have multiplied the tensor by any one of these."""
    truncates: bool = False

    @property
    def largest(self) -> float:
        """The largest relative error."""
        return 2 * self.roundoff if self.truncates else self.roundoff


class Allowance(NamedTuple):
    meaning: str
    terms: Callable[[Format, float], dict[str, Any]]
    """From the input type and the scale: what it adds to the oracle's `Arithmetic`."""
    implied_by: str | None = None
    """The level that covers it."""
    suggested_for: tuple[int, ...] = (16, 32)
    """The bits of the input types for which a hint may name it."""


def _split_scale(format: Format, scale: float) -> dict[str, Any]:
    root = math.sqrt(abs(scale))
    return {} if math.frexp(root)[0] in (0, 0.5) else {"operands": (Rounding(format.roundoff, (root,)),)}


def _tf32(format: Format, scale: float) -> dict[str, Any]:
    if format.bits < 32:  # such inputs lose nothing, but the weights do
        return {"weight_truncation": _TF32_ROUNDOFF}
    factors = (1.0, scale, scale * LOG2_E, math.sqrt(abs(scale)))
    return {
        "operands": (Rounding(_TF32_ROUNDOFF, factors, truncates=True),),
        "values": (Rounding(_TF32_ROUNDOFF, truncates=True),),
        "weight_truncation": _TF32_ROUNDOFF,
    }


def _narrow(term: str) -> Callable[[Format, float], dict[str, Any]]:
    return lambda format, scale: {term: format.roundoff} if format.bits == 16 else {}


ALLOWANCES = {
    "narrow_partials": Allowance(
        "partial outputs and gradients, as in split-KV or ring attention, are rounded to the input type",
        _narrow("partials"),
    ),
    "approximate_tanh": Allowance(
        "tanh is the hardware's, good to 11 bits", lambda format, scale: {"tanh": _TANH_ROUNDOFF}, "O2"
    ),
    "tf32": Allowance("fp32 matmuls keep 10 bits of their operands", _tf32, suggested_for=(32,)),
    "split_scale": Allowance(
        "q and k are each multiplied by sqrt(scale), and then rounded to the input type",
        _split_scale,
        suggested_for=(16,),
    ),
    "narrow_scores": Allowance("the scores are rounded to the input type", _narrow("scores"), "O2"),
}
"""Those that excuse the least come first."""
