"""FlashInfer's batched prefill, on packed and on paged keys, and its batched decode."""

import math
from functools import cache
from typing import Any

import flashinfer
import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band, band_mask
from fmha_harness.cases.geometry import masking

_WORKSPACE_BYTES = 256 << 20
_ALLOWS = ("approximate_tanh", "narrow_partials")
"""Its softcap uses the hardware's tanh, and it stores split-KV partials in the output's type."""


def _refusal(case: FmhaArgs) -> str | None:
    _, right = band(masking(case).causal, masking(case).window)
    return "FlashInfer's window has no right side" if right else None


_DECLARED: dict[str, Any] = {
    "devices": "cuda",
    "head_dims": (64, 128, 256, (192, 128)),
    "differentiable": False,
    "compiles": True,
    "allows": _ALLOWS,
    "refuses": _refusal,
}


@kernel(**_DECLARED)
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
    tree_mask: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(q.device), "NHD")
    wrapper.plan(
        cu_seqlens_q,
        cu_seqlens_kv,
        custom_mask=_custom_mask(tree_mask, cu_seqlens_q.diff(), cu_seqlens_kv.diff(), causal, window),
        **_options(q, v, scale, softcap, causal, window),
    )
    return _answer(wrapper.run(q, k, v, return_lse=return_lse), return_lse)


@kernel(kv_precisions="e4m3", **_DECLARED)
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
    tree_mask: Tensor | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), "NHD")
    wrapper.plan(
        cu_seqlens_q,
        *_page_list(block_table, kv_lens, k.shape[1]),
        page_size=k.shape[1],
        kv_data_type=k.dtype,
        custom_mask=_custom_mask(tree_mask, cu_seqlens_q.diff(), kv_lens, causal, window),
        **_options(q, v, scale, softcap, causal, window),
    )
    cache = _with_equal_strides(k, v, block_table)
    return _answer(wrapper.run(q, cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse), return_lse)


@kernel(
    **_DECLARED
    | {"kv_precisions": "nvfp4", "always_quantized": True, "head_dims": (64, 128, 256), "contiguous": True}
)
def nvfp4(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    k_scale: float,
    v_scale: float,
    k_block_scales: Tensor,
    v_block_scales: Tensor,
    causal: bool = False,
    window: Window | None = None,
) -> Tensor:
    """The backend is the one that reads the block scales in plain order."""
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), "NHD", backend="fa2")
    options = _options(q, v, scale, None, causal, window) | {"head_dim_vo": q.shape[-1]}
    pages = _page_list(block_table, kv_lens, k.shape[1])
    wrapper.plan(cu_seqlens_q, *pages, page_size=k.shape[1], kv_data_type=k.dtype, **options)
    scales = {"k_scale": k_scale, "v_scale": v_scale, "kv_cache_sf": (k_block_scales, v_block_scales)}
    out: Tensor = wrapper.run(q, (k, v), **scales)
    return out


def _decode_refusal(case: FmhaArgs) -> str | None:
    group = case.num_head // (case.num_kv_heads or case.num_head)
    if group not in (1, 2, 3, 4, 8) and ("use_tensor_cores", "False") in (case.vary or ()):
        return "without tensor cores, only groups of 1, 2, 3, 4 and 8 heads are in every FlashInfer"
    return None


@kernel(
    devices="cuda",
    query_lens=1,
    head_dims=(64, 128, 256),
    differentiable=False,
    compiles=True,
    allows=_ALLOWS,
    kv_precisions="e4m3",
    vary={"use_tensor_cores": (True, False)},
    refuses=_decode_refusal,
)
def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
    k_scale: float | None = None,
    v_scale: float | None = None,
    use_tensor_cores: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """The one query is at the last key, so only the left of its band hides anything."""
    left, _ = band(causal, window)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(q.device), "NHD", use_tensor_cores=use_tensor_cores
    )
    wrapper.plan(
        *_page_list(block_table, kv_lens, k.shape[1]),
        num_qo_heads=q.shape[2],
        num_kv_heads=k.shape[2],
        head_dim=q.shape[3],
        page_size=k.shape[1],
        window_left=-1 if left is None else left,
        sm_scale=scale,
        logits_soft_cap=softcap,
        q_data_type=q.dtype,
        kv_data_type=k.dtype,
    )
    cache = _with_equal_strides(k, v, block_table)
    result = wrapper.run(q[:, 0], cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)
    out, lse = result if return_lse else (result, None)
    return out[:, None] if lse is None else (out[:, None], lse[..., None] * math.log(2))


def _with_equal_strides(k: Tensor, v: Tensor, block_table: Tensor) -> tuple[Tensor, Tensor]:
    """Its decode kernel and its sm90 prefill find V by K's strides, so V's pages are copied to have them."""
    if k.stride() == v.stride():
        return k, v
    pages = block_table.unique().long()
    moved = v.new_empty_strided(v.shape, k.stride())
    moved.view(torch.uint8)[pages] = v.view(torch.uint8)[pages]
    return k, moved


def _page_list(block_table: Tensor, kv_lens: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence begins in one list of the pages in use, that list, and the last pages' lengths."""
    pages = (kv_lens + size - 1) // size
    starts = torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int()
    used = block_table[torch.arange(block_table.shape[1], device=pages.device) < pages[:, None]]
    return starts, used, kv_lens - (pages - 1).clamp(min=0) * size


def _custom_mask(
    trees: Tensor | None, q_lens: Tensor, kv_lens: Tensor, causal: bool, window: Window | None
) -> Tensor | None:
    """Each sequence's [queries, keys], flat and end to end. It replaces `causal`, so it has the band."""
    if trees is None:
        return None
    masks = []
    for tree, queries, keys in zip(trees, q_lens.tolist(), kv_lens.tolist(), strict=True):
        visible = band_mask(queries, keys, band(causal, window), trees.device)
        visible[:, keys - queries :] &= tree[:queries, :queries]
        masks.append(visible.flatten())
    return torch.cat(masks)


@cache
def workspace(device: torch.device) -> Tensor:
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
