"""Stands in for flash-attn 2, with the parameters of its flash_attn_interface.py."""

from plain_attention import cached, flash, split


def flash_attn_func(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):  # fmt: skip
    assert dropout_p == 0
    assert k.shape == v.shape
    out, lse = flash(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes, packed=False)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None,
):  # fmt: skip
    assert (dropout_p, block_table) == (0, None)
    qkv = split(q, cu_seqlens_q, max_seqlen_q), *(split(t, cu_seqlens_k, max_seqlen_k) for t in (k, v))
    out, lse = flash(*qkv, softmax_scale, causal, window_size, softcap, alibi_slopes, packed=True)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    assert block_table is None or k_cache.shape[1] % 256 == 0
    rotary = rotary_cos, rotary_sin, rotary_interleaved, causal or window_size != (-1, -1)
    qkv = cached(q, (k_cache, v_cache), (k, v), block_table, cache_seqlens, *rotary)
    out, lse = flash(*qkv, softmax_scale, causal, window_size, softcap, alibi_slopes, packed=False)
    return (out, lse) if return_softmax_lse else out
