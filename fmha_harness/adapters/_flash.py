"""The conventions that the releases of flash-attn share, and torch's copy of them."""

import math
from typing import Any

from torch import Tensor

from fmha_harness import FmhaArgs
from fmha_harness.adapters._band import Window, band
from fmha_harness.cases.geometry import masking, rotated_channels, sequence_groups

ALLOWS = ("approximate_tanh",)
"""Their softcap uses the hardware's tanh. Their split-KV partials are fp32."""
SPLITS = {"num_splits": (0, 1, 2, 7)}
"""With 0, the library chooses."""


def options(scale: float, softcap: float | None, causal: bool, window: Window | None) -> dict[str, Any]:
    """`causal` leaves the window as it is, as users do: a right side of 0 turns off a path for decoding."""
    return {"softmax_scale": scale, "softcap": softcap or 0.0, "causal": causal, "window_size": sides(window)}


def sides(window: Window | None) -> tuple[int, ...]:
    return tuple(-1 if side is None else side for side in window or (None, None))


def rotation(q: Tensor, cos: Tensor | None, sin: Tensor | None, interleaved: bool) -> dict[str, Any]:
    """The tables must have q's type."""
    if cos is None or sin is None:
        return {}
    return {"rotary_cos": cos.to(q.dtype), "rotary_sin": sin.to(q.dtype), "rotary_interleaved": interleaved}


def rotary_refusal(case: FmhaArgs) -> str | None:
    if not case.rotary:
        return None
    if not case.append:
        return "flash-attn rotates only while it appends"
    if rotated_channels(case) % 16:
        return "flash-attn rotates a multiple of 16 channels"
    _, right = band(masking(case).causal, masking(case).window)
    if right != 0 and any(group.queries > 1 for group in sequence_groups(case)):
        return "without a causal mask, flash-attn may rotate all queries by the first one's position"
    return None


def folds_heads(case: FmhaArgs, most_queries: int, most_keys: int) -> bool:
    """With one query and no mask, flash-attn 2 turns each group of heads into the queries of one head."""
    left, right = band(masking(case).causal, masking(case).window)
    is_open = (left is None or left >= most_keys) and not right
    is_grouped = case.num_kv_heads not in (None, case.num_head)
    has_alibi = case.alibi or case.alibi_non_causal
    return most_queries == 1 and is_grouped and is_open and not has_alibi and not case.dropout_p


def folds_an_empty_sequence(case: FmhaArgs) -> bool:
    """Its packed function folds as if every sequence had a query, and raises an error if one has none."""
    _, queries, keys = zip(*sequence_groups(case), strict=True)
    return min(queries) == 0 and folds_heads(case, max(queries), max(keys))


def longest(cu_seqlens: Tensor) -> int:
    return int(cu_seqlens.diff().max())


def answer(result: Any, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    """flash-attn marks a row with no visible key by an LSE of +inf, and we by -inf."""
    out, *extras = result if isinstance(result, tuple) else (result,)
    return (out, extras[0].masked_fill(extras[0] == math.inf, -math.inf)) if return_lse else out
