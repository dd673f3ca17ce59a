"""Stands in for flash-attn 2, with the parameters of its flash_attn_interface.py."""

import flash2_operator as operator
from plain_attention import cached, flash, require, split


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):  # fmt: skip
    require(not (softcap and dropout_p), "a softcap goes without dropout")
    queries, keys = q.shape[1], k.shape[1]
    operator.check(q, k, v, queries, launches=keys > 0)
    window = operator.sides(causal, operator.opened(window_size, keys), queries, alibi_slopes)
    operator.folds(q, k, queries, window, alibi_slopes, dropout_p)
    window = operator.launched(window, keys)
    out, lse = flash(
        q, k, v, softmax_scale, False, window, softcap, alibi_slopes, packed=False, drop=dropout_p
    )
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None,
):  # fmt: skip
    assert block_table is None
    require(not (softcap and dropout_p), "a softcap goes without dropout")
    qkv = split(q, cu_seqlens_q, max_seqlen_q), *(split(t, cu_seqlens_k, max_seqlen_k) for t in (k, v))
    sizes = cu_seqlens_q, max_seqlen_q, max_seqlen_k
    window = operator.packed_window(q, k, v, *sizes, causal, window_size, alibi_slopes, dropout_p)
    out, lse = flash(*qkv, softmax_scale, False, window, softcap, alibi_slopes, packed=True, drop=dropout_p)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    require(block_table is None or k_cache.shape[1] % 256 == 0, "a page must be a multiple of 256 keys")
    queries, capacity = q.shape[1], k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    operator.check(q, k_cache, v_cache, queries)
    window = operator.sides(causal, window_size, queries, alibi_slopes)
    if q.shape[3] % 8 == 0 and operator.folds(q, k_cache, queries, window, alibi_slopes):
        queries = q.shape[2] // k_cache.shape[2]
    require(k is None or queries <= capacity, "the new keys must be no more than the cache holds")
    window = operator.launched(window, capacity)
    rotary = rotary_cos, rotary_sin, rotary_interleaved, window != (-1, -1)
    qkv = cached(q, (k_cache, v_cache), (k, v), block_table, cache_seqlens, *rotary)
    out, lse = flash(*qkv, softmax_scale, False, window, softcap, alibi_slopes, packed=False)
    return (out, lse) if return_softmax_lse else out
