"""FlashAttention-3, built from the `hopper` folder of flash-attention: dense, packed, fp8, and cached."""

import inspect

import flash_attn_interface
import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window
from fmha_harness.adapters._flash import ALLOWS, SPLITS, answer, longest, options, rotary_refusal, rotation

_HAS_LSE = "return_attn_probs" in inspect.signature(flash_attn_interface.flash_attn_func).parameters
"""Up to v2.8.3, only the function for a KV cache returns it."""
_WITH_CACHE = {
    "devices": "cuda",
    "differentiable": False,
    "allows": ALLOWS,
    "vary": SPLITS,
    "finite_padding": True,
}
"""It loads whole tiles of V, and does not clear the slots past a length."""


def _refusal(case: FmhaArgs) -> str | None:
    if case.head_dim % 8 or case.head_dim > 256:
        return "flash-attn 3 needs a d that is a multiple of 8, up to 256"
    if case.head_dim_v not in (None, case.head_dim) and (case.head_dim, case.head_dim_v) != (192, 128):
        return "this adapter takes dv = d, or 192 and 128"
    if case.head_dim_v not in (None, case.head_dim) and not _may_be_hopper():
        return "flash-attn 3 needs dv = d, except on sm90"
    if case.backward and (case.chunk_size or case.chunked_attention_size):
        return "flash-attn 3 has no backward pass for chunks"
    if case.backward and case.head_dim > 192:
        return "flash-attn 3 has no deterministic backward pass above d = 192"
    return rotary_refusal(case)


def _may_be_hopper() -> bool:
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9


def _unpaged_refusal(case: FmhaArgs) -> str | None:
    if case.save_softmax and not _HAS_LSE:
        return "this flash-attn 3 has no return_attn_probs; flash-attn3-paged tests its LSE"
    return _refusal(case)


@kernel(layout="bshd", devices="cuda", differentiable_lse=False, allows=ALLOWS, refuses=_unpaged_refusal)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk_size: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn_interface.flash_attn_func(
        *(q, k, v),
        attention_chunk=chunk_size or 0,
        deterministic=True,  # of the backward pass
        **({"return_attn_probs": True} if return_lse else {}),
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)


@kernel(devices="cuda", differentiable_lse=False, allows=ALLOWS, refuses=_unpaged_refusal)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk_size: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn_interface.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_kv, longest(cu_seqlens_q), longest(cu_seqlens_kv)),
        attention_chunk=chunk_size or 0,
        deterministic=True,
        **({"return_attn_probs": True} if return_lse else {}),
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)


def _fp8_refusal(case: FmhaArgs) -> str | None:
    if case.head_dim % 16 or not _may_be_hopper():
        return "flash-attn 3 has e4m3 only on sm90, for a d that is a multiple of 16"
    return _refusal(case)


@kernel(
    layout="bshd",
    devices="cuda",
    precisions="e4m3",
    kv_scales="batch_head",
    equal_head_dims=True,
    differentiable=False,
    allows=ALLOWS,
    refuses=_fp8_refusal,
)
def fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    q_scale: float,
    k_scale: Tensor,
    v_scale: Tensor,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    scales = {"q_descale": torch.full_like(k_scale, q_scale), "k_descale": k_scale, "v_descale": v_scale}
    result = flash_attn_interface.flash_attn_func(
        q, k, v, **scales, **options(scale, softcap, causal, window)
    )
    return answer(result, return_lse=False)


@kernel(refuses=_refusal, **_WITH_CACHE)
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
    chunk_size: int | None = None,
    return_lse: bool = False,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    num_splits: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn_interface.flash_attn_with_kvcache(
        *(q, k, v, k_new, v_new),
        cache_seqlens=kv_lens,
        page_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=None if k_new is None else cu_seqlens_q,
        max_seqlen_q=longest(cu_seqlens_q),
        attention_chunk=chunk_size or 0,
        num_splits=num_splits,
        return_softmax_lse=return_lse,
        **rotation(q, rotary_cos, rotary_sin, rotary_interleaved),
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)


@kernel(layout="bshd", refuses=_refusal, **_WITH_CACHE)
def kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk_size: int | None = None,
    return_lse: bool = False,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    num_splits: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn_interface.flash_attn_with_kvcache(
        *(q, k, v, k_new, v_new),
        cache_seqlens=kv_lens,
        attention_chunk=chunk_size or 0,
        num_splits=num_splits,
        return_softmax_lse=return_lse,
        **rotation(q, rotary_cos, rotary_sin, rotary_interleaved),
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)
