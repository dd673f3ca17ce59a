"""Stands in for flash-attn 4.0.0b43, with the parameters of its interface.py as far as `return_lse`."""

import math

from plain_attention import flash, gather, loaded_past, split


def _attend(qkv, scale, causal, window, softcap, sinks, return_lse, packed, past=None):
    sides = [-1 if side is None else side for side in window]
    out, lse = flash(
        *qkv, scale, causal, sides, softcap, packed=packed, sinks=sinks, empty=-math.inf, past=past
    )
    return out, lse if return_lse else None


def flash_attn_func(
    q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
    learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, score_mod=None,
    score_mod_bwd=None, mask_mod=None, aux_tensors=None, aux_scalars=None, block_sparse_tensors=None,
    block_sparse_tensors_bwd=None, return_lse=False,
):  # fmt: skip
    assert qv is None
    return _attend((q, k, v), softmax_scale, causal, window_size, softcap, learnable_sink, return_lse, False)


def flash_attn_varlen_func(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None,
    softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
    num_splits=1, pack_gqa=None, deterministic=False, score_mod=None, score_mod_bwd=None, mask_mod=None,
    block_sparse_tensors=None, aux_tensors=None, aux_scalars=None, return_lse=False,
):  # fmt: skip
    assert qv is None
    if page_table is None:
        past = None
        kv = (split(tensor, cu_seqlens_k, max_seqlen_k) for tensor in (k, v))
    else:
        assert cu_seqlens_k is None
        past = loaded_past(v, page_table, seqused_k)
        kv = (gather(pool, page_table, seqused_k) for pool in (k, v))
    qkv = split(q, cu_seqlens_q, max_seqlen_q), *kv
    return _attend(qkv, softmax_scale, causal, window_size, softcap, learnable_sink, return_lse, True, past)
