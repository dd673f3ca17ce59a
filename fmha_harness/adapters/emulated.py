"""A tiled low-precision kernel in plain torch, so that every format and recipe can be tried on a CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmha_harness import kernel
from fmha_harness.attention.format import Format
from fmha_harness.attention.formats import FORMATS, PLAIN_CACHES
from fmha_harness.attention.precision.quantizers import apply_scale
from fmha_harness.attention.precision.recipes import QUANTIZERS

Scale = Tensor | float
_TILE = 128


def format_of(tensor: Tensor, *, q: Tensor) -> Format:
    """Of those that this kernel declares. `uint8` is int4 in a cache beside a 16-bit Q, and else hif8."""
    alike = (format for format in FORMATS.values() if format.dtype == tensor.dtype)
    return next(f for f in alike if (f.precisions if tensor.dtype == q.dtype else f.is_for_caches))


def round_weights(weights: Tensor, format: Format) -> Tensor:
    """In 8 bits, the largest weight goes to the top of the range, to keep small ones from flushing."""
    gain = format.full_scale if format.bits == 8 else 1
    rounded: Tensor = format.round(weights * gain)
    return rounded / gain


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    window: tuple[int | None, int | None] | None,
    rounded: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """Online softmax over decoded tensors, in fp32 but for the weights."""
    batch, heads, queries, _ = q.shape
    keys, (left, right) = k.shape[2], window or (None, None)
    right = 0 if causal else right
    q = q.unflatten(1, (k.shape[1], -1))
    position = torch.arange(keys - queries, keys, device=q.device)[:, None]
    top = q.new_full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
    for start in range(0, keys, _TILE):
        tile = slice(start, start + _TILE)
        scores = q @ k[:, :, None, tile].mT * scale
        ahead = torch.arange(keys, device=q.device)[tile] - position
        if left is not None:
            scores.masked_fill_(ahead < -left, -math.inf)
        if right is not None:
            scores.masked_fill_(ahead > right, -math.inf)
        new_top = top.maximum(scores.amax(-1, keepdim=True))
        base = new_top.nan_to_num(neginf=0.0)
        weights, factor, top = (scores - base).exp(), (top - base).exp(), new_top
        total = total * factor + weights.sum(-1, keepdim=True)
        out = out * factor + rounded(weights) @ v[:, :, None, tile]
    lse = (top + total.log()).reshape(batch, heads, queries)
    return (out / total.clamp(min=1)).flatten(1, 2), lse


@kernel(
    precisions=("e4m3", "e5m2", "int8", "hif8", "fp16_fp32", "bf16"),
    kv_precisions=PLAIN_CACHES,
    quantizers=QUANTIZERS,
    scales_weights=True,
    differentiable=False,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    out: Tensor,
    q_scale: Scale = 1.0,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    scale_block: int | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    decoded_q, decoded_k, decoded_v = (
        apply_scale(format_of(tensor, q=q).decode(tensor), factor, scale_block, axis)
        for tensor, factor, axis in ((q, q_scale, -1), (k, k_scale, -1), (v, v_scale, -2))
    )
    format = format_of(q, q=q)
    result, lse = attend(
        decoded_q, decoded_k, decoded_v, scale, causal, window, lambda p: round_weights(p, format)
    )
    out.copy_(result)
    return (out, lse) if return_lse else out
