"""torch's `flex_attention`: eager, which holds all the scores, and compiled, which fuses them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band

# Past its limit of eight variants, dynamo would run the eager kernel in place of the compiled one.
_NO_LIMIT = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
_fused = torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _unfused(q: Tensor, *args: Any, **options: Any) -> Any:
    """Even eager `flex_attention` traces each new variant, which only its backward pass needs."""
    with torch.compiler.set_stance("default" if q.requires_grad else "force_eager"):
        return flex_attention(q, *args, **options)


def _adapter(flex: Callable[..., Any], **declared: Any) -> Callable[..., Any]:
    @kernel(precisions=("fp16_fp32", "bf16", "fp32"), **declared)
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        causal: bool = False,
        window: Window | None = None,
        chunk_size: int | None = None,
        mask: Tensor | None = None,
        return_lse: bool = False,
    ) -> Any:
        queries, keys, sides = q.shape[2], k.shape[2], band(causal, window)
        blocks = None
        if mask is not None or chunk_size or sides != (None, None):
            blocks = _block_mask(queries, keys, sides, chunk_size, mask, q.device)
        modify = _score_mod(softcap, alibi_slopes, keys - queries, q.device)
        options = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
        with torch._dynamo.config.patch(_NO_LIMIT):
            out, extras = flex(q, k, v, modify, blocks, return_aux=AuxRequest(lse=return_lse), **options)
        return (out, extras.lse) if return_lse else out

    return attention


def _score_mod(softcap: float | None, slopes: Tensor | None, offset: int, device: torch.device) -> Any:
    if not softcap and slopes is None:
        return None
    # Numbers are captured as tensors, so that a new value is not a new kernel.
    cap = torch.tensor(float(softcap), device=device) if softcap else None
    first = torch.tensor(offset, device=device)

    def modify(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        score = score if cap is None else cap * torch.tanh(score / cap)
        return score if slopes is None else score - slopes[head] * (first + row - key).abs()

    return modify


def _block_mask(
    queries: int, keys: int, sides: Window, chunk_size: int | None, mask: Tensor | None, device: torch.device
) -> BlockMask:
    everything = queries + keys
    first = torch.tensor(keys - queries, device=device)
    left, right = (torch.tensor(everything if side is None else side, device=device) for side in sides)
    chunk = torch.tensor(chunk_size, device=device) if chunk_size else None

    def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        position = first + row
        seen = (key >= position - left) & (key <= position + right)
        seen = seen if chunk is None else seen & (key // chunk == position // chunk)
        return seen if mask is None else seen & mask[batch, head, row, key]

    batch, heads = (None, None) if mask is None else mask.shape[:2]
    return create_block_mask(visible, batch, heads, queries, keys, device)


def _on_cpu(case: FmhaArgs) -> bool:
    return case.force_cpu or not torch.accelerator.is_available()


def _refusal(case: FmhaArgs) -> str | None:
    if case.backward and _on_cpu(case):
        return "flex_attention has no backward pass on a CPU"
    return None


def _compiled_refusal(case: FmhaArgs) -> str | None:
    if case.save_softmax and _on_cpu(case):
        return "compiled flex_attention returns no LSE on a CPU"
    if not _on_cpu(case) and min(case.head_dim, case.head_dim_v or 16) < 16:
        return "compiled flex_attention needs head sizes of at least 16 on a GPU"
    return _refusal(case)


attention = _adapter(_unfused, refuses=_refusal)
compiled = _adapter(_fused, refuses=_compiled_refusal)
