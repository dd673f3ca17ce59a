"""What an append must leave in the cache."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fmha_harness.attention.cache_format import CacheFormat, Stored
from fmha_harness.attention.format import Format
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.memory import bits

_FLOOR = 1e-6
"""vLLM writes no smaller scale for a token."""


@dataclass(frozen=True)
class Write:
    """The new rows of K or of V, as [token, heads, dim]."""

    name: str
    wanted: Tensor
    """As the kernel got them, or in float64 if it must rotate them."""
    pages: Tensor
    rows: Tensor
    wide: Format
    """That of q."""
    format: CacheFormat | None = None
    """None if the kernel does not quantize them."""
    scale: float | Tensor | None = None
    """None if it also writes a scale for each token."""

    def negated(self) -> Write:
        wanted = bits(self.wanted) ^ torch.iinfo(bits(self.wanted).dtype).min
        return replace(self, wanted=wanted.view(self.wanted.dtype))

    def check(self, stored: Stored, scale: Tensor | None) -> None:
        """Of what the cache holds at the rows' slots. Raises `Fault`."""
        exact, size = self.wanted.float(), self.wanted.float().abs().nan_to_num()
        slack = 2 * self.wide.roundoff * size + 2.0**-22 * size.amax(-1, keepdim=True) + 2 * self.wide.tiny
        if self.format:
            found = self.format.load(stored) * (self.scale if scale is None else scale)
            ideal, allowed = self._roundings(self.format, exact)
            wrong = ~((found - exact).abs() <= allowed + 2 * slack)
        elif self.wanted.dtype == stored.data.dtype:
            found, ideal = stored.data.float(), exact
            wrong = (bits(stored.data) != bits(self.wanted)) & (found != exact)
        else:
            found, ideal = stored.data.float(), exact
            wrong = ~((found - exact).abs() <= slack) & ~(found.isnan() & exact.isnan())
        if not wrong.any():
            return
        token, head, channel = at = tuple(wrong.nonzero()[0].tolist())
        place = f"page {int(self.pages[token])}, slot {int(self.rows[token])}, head {head}, channel {channel}"
        text = (
            f"{int(wrong.sum())} of the {wrong.numel()} values appended to the cache {self.name} are wrong; "
            f"{place} holds {float(found[at]):.6g}, but should hold {float(ideal[at]):.6g}"
        )
        if self.format:
            text += f" once decoded, from {float(exact[at]):.6g}"
        if self.format and scale is not None:
            usual = float(self.format.token_scales(exact)[token, head])
            text += f"; its scale is {float(scale[token, head]):.6g}, and should be {usual:.6g}"
        raise Fault("cache", text)

    def _roundings(self, format: CacheFormat, exact: Tensor) -> tuple[Tensor, Tensor]:
        """The right values, and the most that any right way to round is off.

        A kernel may round a value to q's type first, and that can tip it over a tie, or change its scale.
        """
        nudge, results = 2 * self.wide.roundoff, []
        for writer in (format, *(replace(format, encode=encode) for encode in format.other_encodings)):
            for values in (exact, exact * (1 - nudge), exact * (1 + nudge)):
                scale = format.token_scales(values) if self.scale is None else self.scale
                results.append(writer.round(values, scale))
        if self.scale is None:
            results.append(format.round(exact, format.token_scales(exact).clamp(min=_FLOOR)))
        return results[0], (torch.stack(results) - exact).abs().amax(0)
