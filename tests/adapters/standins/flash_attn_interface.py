"""Stands in for flash-attn 3, with the parameters of its hopper/flash_attn_interface.py."""

import torch
from plain_attention import cached, flash, loaded_past, require, split


def _check(q, v):
    d, dv = q.shape[-1], v.shape[-1]
    require(d <= 256 and d % 8 == dv % 8 == 0, "head sizes must be multiples of 8, up to 256")
    if d != dv:
        require((128 < d <= 192 and 96 < dv <= 128) or (d <= 64 and dv <= 512), "no kernel has this dv")
        require(torch.cuda.get_device_capability()[0] == 9, "only Hopper takes a dv of its own")


def flash_attn_func(
    q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
    sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    _check(q, v)
    if q.dtype == torch.float8_e4m3fn:
        assert q_descale.shape == k_descale.shape == v_descale.shape == (len(k), k.shape[2])
        k = k.float() * (q_descale * k_descale)[:, None, :, None]
        q, v = q.bfloat16(), v.float() * v_descale[:, None, :, None]
    out, lse = flash(
        q, k, v, softmax_scale, causal, window_size, softcap, None, attention_chunk, packed=False
    )
    return (out, lse) if return_attn_probs else out


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
    softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
    window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False,
    sm_margin=0, return_attn_probs=False,
):  # fmt: skip
    _check(q, v)
    assert (seqused_q, seqused_k) == (None, None)
    qkv = split(q, cu_seqlens_q, max_seqlen_q), *(split(t, cu_seqlens_k, max_seqlen_k) for t in (k, v))
    out, lse = flash(*qkv, softmax_scale, causal, window_size, softcap, None, attention_chunk, packed=True)
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,
    cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None,
    max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0,
    rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0,
    return_softmax_lse=False,
):  # fmt: skip
    _check(q, v_cache)
    if packed := cu_seqlens_q is not None:
        assert max_seqlen_q is not None
        q = split(q, cu_seqlens_q, max_seqlen_q)
    if cu_seqlens_k_new is not None:
        k, v = split(k, cu_seqlens_k_new), split(v, cu_seqlens_k_new)
    rotary = rotary_cos, rotary_sin, rotary_interleaved, causal or window_size != (-1, -1)
    qkv = cached(q, (k_cache, v_cache), (k, v), page_table, cache_seqlens, *rotary)
    past = loaded_past(v_cache, page_table, cache_seqlens.new_tensor([len(keys) for keys in qkv[1]]))
    options = softmax_scale, causal, window_size, softcap, None, attention_chunk
    out, lse = flash(*qkv, *options, packed=packed, past=past)
    return (out, lse, None, None) if return_softmax_lse else out
