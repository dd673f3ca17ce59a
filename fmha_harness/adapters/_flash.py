"""The conventions that flash-attn 2 and 3 share."""

import math
from typing import Any

from torch import Tensor

from fmha_harness.adapters._band import Window, band


def options(scale: float, softcap: float | None, causal: bool, window: Window | None) -> dict[str, Any]:
    sides = tuple(-1 if side is None else side for side in band(causal, window))
    return {"softmax_scale": scale, "softcap": softcap or 0.0, "causal": causal, "window_size": sides}


def longest(cu_seqlens: Tensor) -> int:
    return int(cu_seqlens.diff().max())


def answer(result: Any, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    """flash-attn marks a row with no visible key by an LSE of +inf, and we by -inf."""
    out, *extras = result if isinstance(result, tuple) else (result,)
    return (out, extras[0].masked_fill(extras[0] == math.inf, -math.inf)) if return_lse else out
