"""FlashAttention-2, the package flash-attn: dense, packed, and with a paged or a padded cache."""

from collections.abc import Callable
from typing import Any

import flash_attn
import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band
from fmha_harness.adapters._flash import (
    ALLOWS,
    SPLITS,
    answer,
    folds_an_empty_sequence,
    folds_heads,
    longest,
    options,
    rotary_refusal,
    rotation,
)
from fmha_harness.attention.features.padded_cache import padded_capacity
from fmha_harness.cases.geometry import sequence_groups

_PAGE_SIZES = (256, 512)


def _refusal(case: FmhaArgs) -> str | None:
    if case.head_dim > 256 or case.head_dim_v not in (None, case.head_dim):
        return "flash-attn 2 needs dv = d, up to 256"
    if case.softcap and case.dropout_p:
        return "flash-attn 2 has no dropout beside a softcap"
    return rotary_refusal(case)


def _packed_refusal(case: FmhaArgs) -> str | None:
    if folds_an_empty_sequence(case):
        return "flash-attn 2 can't decode grouped heads beside a sequence with no query"
    return _refusal(case)


def _padded_refusal(case: FmhaArgs) -> str | None:
    return _append_refusal(case, lambda keys: padded_capacity(case, keys)) or _refusal(case)


def _paged_refusal(case: FmhaArgs) -> str | None:
    size = case.tokens_per_block or _PAGE_SIZES[0]
    return _append_refusal(case, lambda keys: -(-keys // size) * size) or _refusal(case)


def _append_refusal(case: FmhaArgs, capacity: Callable[[int], int]) -> str | None:
    """It checks that the queries fit the cache after it has folded the heads into them."""
    if not case.append or case.head_dim % 8:
        return None
    calls = [(queries, keys) for _, queries, keys in sequence_groups(case)]
    if len({queries for queries, _ in calls}) == 1:
        calls = [max(calls)]
    group = case.num_head // (case.num_kv_heads or case.num_head)
    if any(folds_heads(case, queries, keys) and group > capacity(keys) for queries, keys in calls):
        return "flash-attn 2 can't append to a cache with fewer slots than a KV head has query heads"
    return None


def _mask(causal: bool, window: Window | None, longest_keys: int) -> tuple[bool, Window | None]:
    """Causal just where flash-attn runs its causal kernel: the band ends at the query, and hides no more."""
    left, right = band(causal, window)
    left = None if left is None or left >= longest_keys else left
    return (True, None) if (left, right) == (None, 0) else (False, (left, right))


def _without_queries(q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    """It would launch an empty grid, which CUDA rejects. The empty sums give K and V gradients of 0."""
    out = q + k[..., :0].sum() + v[..., :0].sum()
    return (out, q.detach().float().sum(-1).mT) if return_lse else out


def _unshifted(result: Any, slopes: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The causal kernel adds `slope * key`, which is `slope * position` more than ALiBi in each row's LSE."""
    out, lse = result[:2]
    return out, (lse - slopes.double()[:, None] * positions[..., None, :]).float()


@kernel(layout="bshd", devices="cuda", differentiable_lse=False, allows=ALLOWS, refuses=_refusal)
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
    if not q.numel():
        return _without_queries(q, k, v, return_lse)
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


@kernel(devices="cuda", differentiable_lse=False, allows=ALLOWS, refuses=_packed_refusal)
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


@kernel(
    devices="cuda",
    page_sizes=_PAGE_SIZES,
    differentiable=False,
    allows=ALLOWS,
    vary=SPLITS,
    refuses=_paged_refusal,
)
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
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    num_splits: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    return _with_cache(
        *(q, k, v, k_new, v_new, kv_lens, scale, softcap, alibi_slopes, causal, window, return_lse),
        block_table=block_table,
        num_splits=num_splits,
        **rotation(q, rotary_cos, rotary_sin, rotary_interleaved),
    )


@kernel(
    layout="bshd", devices="cuda", differentiable=False, allows=ALLOWS, vary=SPLITS, refuses=_padded_refusal
)
def kvcache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    num_splits: int = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    return _with_cache(
        *(q, k, v, k_new, v_new, kv_lens, scale, softcap, alibi_slopes, causal, window, return_lse),
        num_splits=num_splits,
        **rotation(q, rotary_cos, rotary_sin, rotary_interleaved),
    )


def _with_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None,
    v_new: Tensor | None,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    causal: bool,
    window: Window | None,
    return_lse: bool,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    if not q.numel():
        return _without_queries(q, k, v, return_lse)
    keys = kv_lens if k_new is None else kv_lens + q.shape[1]
    causal, window = _mask(causal, window, int(keys.max()))
    result = flash_attn.flash_attn_with_kvcache(
        *(q, k, v, k_new, v_new),
        cache_seqlens=kv_lens,
        alibi_slopes=alibi_slopes,
        return_softmax_lse=return_lse,
        **options(scale, softcap, causal, window),
        **others,
    )
    if causal and return_lse and alibi_slopes is not None:
        positions = keys[:, None] + torch.arange(-q.shape[1], 0, device=q.device)
        result = _unshifted(result, alibi_slopes, positions)
    return answer(result, return_lse)
