"""FlashInfer's batched prefill, on packed and on paged keys."""

import math
from functools import cache
from typing import Any

import flashinfer
import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band
from fmha_harness.cases.geometry import masking

_WORKSPACE_BYTES = 256 << 20


def _refusal(case: FmhaArgs) -> str | None:
    _, right = band(masking(case).causal, masking(case).window)
    return "FlashInfer's window has no right side" if right else None


_declared = kernel(
    devices="cuda", head_dims=(64, 128, 256, (192, 128)), differentiable=False, refuses=_refusal
)


@_declared
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_workspace(q.device), "NHD")
    wrapper.plan(cu_seqlens_q, cu_seqlens_kv, **_options(q, v, scale, softcap, causal, window))
    return _answer(wrapper.run(q, k, v, return_lse=return_lse), return_lse)


@_declared
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    # Its page table is one list of the pages in use, with where each sequence's begin.
    size = k.shape[1]
    pages = (kv_lens + size - 1) // size
    starts = torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int()
    used = block_table[torch.arange(block_table.shape[1], device=q.device) < pages[:, None]]
    in_last_page = kv_lens - (pages - 1).clamp(min=0) * size
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(q.device), "NHD")
    options = _options(q, v, scale, softcap, causal, window)
    wrapper.plan(cu_seqlens_q, starts, used, in_last_page, page_size=size, **options)
    return _answer(wrapper.run(q, (k, v), return_lse=return_lse), return_lse)


@cache
def _workspace(device: torch.device) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _options(
    q: Tensor, v: Tensor, scale: float, softcap: float | None, causal: bool, window: Window | None
) -> dict[str, Any]:
    left, right = band(causal, window)
    return {
        "num_qo_heads": q.shape[-2],
        "num_kv_heads": v.shape[-2],
        "head_dim_qk": q.shape[-1],
        "head_dim_vo": v.shape[-1],
        "causal": right == 0,
        "window_left": -1 if left is None else left,
        "sm_scale": scale,
        "logits_soft_cap": softcap,
        "q_data_type": q.dtype,
    }


def _answer(result: Any, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    """Its LSE is [tokens, heads], in base 2."""
    out, lse = result if return_lse else (result, None)
    return out if lse is None else (out, lse.T * math.log(2))
