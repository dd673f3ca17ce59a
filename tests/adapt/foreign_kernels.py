"""Attention in other people's conventions. They rest on `attend`, so a fault there gives each a twin."""

import math
from collections import namedtuple

import torch


def attend(q, k, v, scale=None, visible=None, bias=None, cap=None, extra=None):
    """[batch, heads, seq, dim] to the output and the LSE. An empty row gives zeros and -inf."""
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if cap:
        scores = cap * (scores / cap).tanh()
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    if extra is not None:
        scores = torch.cat([scores, extra.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1).nan_to_num()[..., : k.shape[2]]
    return (weights @ v).to(q.dtype), scores.logsumexp(-1)


def spoilt(attention, keys=1):
    """The same function, but for the last value of a sequence of over 64, which is lost."""

    def twin(*args, **keywords):
        v = args[keys + 1]
        if v.shape[2] > 64:
            args = (
                *args[: keys + 1],
                v * (torch.arange(v.shape[2]) < v.shape[2] - 1)[:, None],
                *args[keys + 2 :],
            )
        return attention(*args, **keywords)

    return twin


def distances(queries, keys):
    """How far each key lies before its query."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def band(queries, keys, left=-1, right=-1):
    behind = distances(queries, keys)
    return ((behind <= left) | (left < 0)) & ((-behind <= right) | (right < 0))


def one(q, k, v, scale=None, left=-1, right=-1, **more):
    """A sequence, as [seq, heads, dim]."""
    visible = band(len(q), len(k), left, right)
    out, lse = attend(*(t.transpose(0, 1)[None] for t in (q, k, v)), scale, visible, **more)
    return out[0].transpose(0, 1), lse[0]


def flash(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, deterministic=False, return_attn_probs=False,
):  # fmt: skip
    if q.dtype == torch.float32:
        raise RuntimeError("only fp16 and bf16 are supported")
    if q.shape[-1] % 8 or q.shape[-1] > 256 or v.shape[-1] != q.shape[-1]:
        raise RuntimeError("the head size must be a multiple of 8, up to 256")
    lengths = q.shape[1], k.shape[1]
    visible = band(*lengths, window_size[0], 0 if causal else window_size[1])
    bias = None if alibi_slopes is None else -alibi_slopes[..., None, None] * distances(*lengths).abs()
    out, lse = attend(*(t.transpose(1, 2) for t in (q, k, v)), softmax_scale, visible, bias, softcap)
    out = out.transpose(1, 2)
    return (out, lse.masked_fill(lse == -math.inf, math.inf), None) if return_attn_probs else out


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    assert max_seqlen_q >= cu_seqlens_q.diff().max()
    assert max_seqlen_k >= cu_seqlens_k.diff().max()
    qs, ks, vs = (
        t.split(cu.diff().tolist()) for t, cu in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    )
    outs, lses = zip(
        *(one(*qkv, softmax_scale, -1, causal - 1) for qkv in zip(qs, ks, vs, strict=True)), strict=True
    )
    return torch.cat(outs), torch.cat(lses, 1)


def kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, softmax_scale=None, causal=False):
    parts = zip(q, k_cache, v_cache, cache_seqlens.tolist(), strict=True)
    return torch.stack([one(q, k[:n], v[:n], softmax_scale, -1, causal - 1)[0] for q, k, v, n in parts])


def paged_decode(
    output, query, key_cache, value_cache, num_kv_heads, scale, block_tables, seq_lens, block_size
):
    assert key_cache.shape[1:3] == (num_kv_heads, block_size)
    assert key_cache.is_contiguous()
    for at, (pages, length) in enumerate(zip(block_tables, seq_lens, strict=True)):
        k, v = (cache[pages].transpose(1, 2).flatten(0, 1)[:length] for cache in (key_cache, value_cache))
        output[at] = one(query[at, None], k, v, scale)[0][0]


def csr_prefill(
    q, paged_kv_cache, qo_indptr, kv_indptr, kv_indices, kv_last_page_len, causal=False, sm_scale=None,
    window_left=-1, logits_soft_cap=None, return_lse=False,
):  # fmt: skip
    assert paged_kv_cache.is_contiguous()
    results = []
    for at, last in enumerate(kv_last_page_len.tolist()):
        pages = paged_kv_cache[kv_indices[kv_indptr[at] : kv_indptr[at + 1]]]
        k, v = (pages[:, half].flatten(0, 1)[: (len(pages) - 1) * pages.shape[2] + last] for half in (0, 1))
        rows = q[qo_indptr[at] : qo_indptr[at + 1]]
        results.append(one(rows, k, v, sm_scale, window_left, causal - 1, cap=logits_soft_cap))
    out, lse = torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)
    return (out, lse.T / math.log(2)) if return_lse else out


def tutorial(q, k, v, causal, sm_scale):
    assert q.shape == k.shape == v.shape
    assert q.shape[-1] in (16, 32, 64, 128)
    assert q.shape[2] % 32 == 0
    assert q.dtype == torch.float16
    with torch.no_grad():
        return attend(q, k, v, sm_scale, band(q.shape[2], q.shape[2], -1, causal - 1))[0]


def megatron(query_layer, key_layer, value_layer, attention_mask=None):
    q, k, v = (t.permute(1, 2, 0, 3) for t in (query_layer, key_layer, value_layer))
    out = attend(q, k, v, visible=None if attention_mask is None else ~attention_mask)[0]
    return out.permute(2, 0, 1, 3).flatten(2)


def flat_top_left(q, k, v):
    assert q.dim() == 3
    assert len(q) == len(k)
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril()
    return attend(q[None], k[None], v[None], visible=visible)[0][0]


def mistral(xq, xk, xv, is_causal=True, sliding_window=None, s_aux=None):
    visible = band(xq.shape[2], xk.shape[2], sliding_window - 1 if sliding_window else -1, is_causal - 1)
    return attend(xq, xk, xv, visible=visible, extra=s_aux)[0]


def into_a_buffer(a, b, c, out, causal, scale, use_tma, window=-1):
    """No name says which are Q, K and V, and `use_tma` is unknown."""
    assert not use_tma
    visible = band(a.shape[1], b.shape[1], window, 0 if causal else window)
    result, lse = attend(*(t.transpose(1, 2) for t in (a, b, c)), scale, visible)
    out.copy_(result.transpose(1, 2))
    return lse.mT * math.log2(math.e)


def eager(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
    key, value = (t.repeat_interleave(module.num_key_value_groups, 1) for t in (key, value))
    assert key.shape[1] == query.shape[1]
    assert not module.training
    out, lse = attend(query, key, value, scaling, bias=attention_mask)
    return out.masked_fill((lse == -math.inf)[..., None], math.nan).transpose(1, 2), None


def qkv_packed(qkv, causal=False):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return {"out": attend(q, k, v, visible=band(q.shape[2], q.shape[2], -1, causal - 1))[0].transpose(1, 2)}


Result = namedtuple("Result", "weights output")


class Unscaled(torch.nn.Module):
    def forward(self, queries, keys, values, num_heads):
        if keys.shape[-1] != queries.shape[-1]:
            raise ValueError("no grouped heads")
        q, k, v = (
            t.unflatten(2, (num_heads, t.shape[2] // num_heads)).transpose(1, 2)
            for t in (queries, keys, values)
        )
        return Result(None, attend(q, k, v, 1.0)[0].transpose(1, 2).flatten(2))
