"""FlashAttention-2, the package flash-attn: dense, packed and paged."""

from typing import Any

import flash_attn
import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band
from fmha_harness.adapters._flash import answer, longest, options


def _refusal(case: FmhaArgs) -> str | None:
    if case.head_dim > 256 or case.head_dim_v not in (None, case.head_dim):
        return "flash-attn 2 needs dv = d, up to 256"
    if case.softcap and case.dropout_p:
        return "flash-attn 2 has no dropout beside a softcap"
    return None


def _mask(causal: bool, window: Window | None, longest_keys: int) -> tuple[bool, Window]:
    """Causal just where flash-attn runs its causal kernel: the band ends at the query, and hides no more."""
    left, right = band(causal, window)
    left = None if left is None or left >= longest_keys else left
    return (left, right) == (None, 0), (left, right)


def _unshifted(result: Any, slopes: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The causal kernel adds `slope * key`, which is `slope * position` more than ALiBi in each row's LSE."""
    out, lse = result[:2]
    return out, (lse - slopes.double()[:, None] * positions[..., None, :]).float()


@kernel(layout="bshd", devices="cuda", refuses=_refusal)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    causal, window = _mask(causal, window, k.shape[1])
    result = flash_attn.flash_attn_func(
        *(q, k, v, dropout_p),
        alibi_slopes=alibi_slopes,
        deterministic=True,  # of the backward pass
        return_attn_probs=return_lse,
        **options(scale, softcap, causal, window),
    )
    if causal and return_lse and alibi_slopes is not None:
        positions = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
        result = _unshifted(result, alibi_slopes, positions)
    return answer(result, return_lse)


@kernel(devices="cuda", refuses=_refusal)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    causal, window = _mask(causal, window, longest(cu_seqlens_kv))
    result = flash_attn.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_kv, longest(cu_seqlens_q), longest(cu_seqlens_kv), dropout_p),
        alibi_slopes=alibi_slopes,
        deterministic=True,
        return_attn_probs=return_lse,
        **options(scale, softcap, causal, window),
    )
    if causal and return_lse and alibi_slopes is not None:
        offsets = (cu_seqlens_kv.diff() - cu_seqlens_q[1:]).repeat_interleave(cu_seqlens_q.diff())
        positions = torch.arange(len(q), device=q.device) + offsets
        result = _unshifted(result, alibi_slopes, positions)
    return answer(result, return_lse)


@kernel(devices="cuda", page_sizes=(256, 512), differentiable=False, refuses=_refusal)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    causal, window = _mask(causal, window, int(kv_lens.max()))
    result = flash_attn.flash_attn_with_kvcache(
        *(q, k, v),
        cache_seqlens=kv_lens,
        block_table=block_table,
        alibi_slopes=alibi_slopes,
        return_softmax_lse=return_lse,
        **options(scale, softcap, causal, window),
    )
    if causal and return_lse and alibi_slopes is not None:
        positions = kv_lens[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
        result = _unshifted(result, alibi_slopes, positions)
    return answer(result, return_lse)
