"""Serving kernels and a pair of functions, with signatures of their own."""

import torch

E4M3 = torch.float8_e4m3fn


def _attend(query, keys, values, scale):
    """[heads, dim] on [keys, kv_heads, dim]."""
    group = len(query) // keys.shape[1]
    keys, values = (x.repeat_interleave(group, 1) for x in (keys, values))
    weights = (torch.einsum("hd,khd->hk", query.float(), keys) * scale).softmax(-1)
    return torch.einsum("hk,khd->hd", weights, values)


def _step(query, caches, scales, block_tables, seq_lens, sm_scale):
    """Each of `scales` gives those of a sequence's slots."""
    size, outputs = caches[0].shape[1], []
    for row, table, length in zip(query, block_tables, seq_lens, strict=True):
        at = table[torch.arange(length) // size].long(), torch.arange(length) % size
        decoded = (_gathered(cache, at) * scale(at) for cache, scale in zip(caches, scales, strict=True))
        outputs.append(_attend(row, *decoded, sm_scale))
    return torch.stack(outputs).to(query.dtype)


def _gathered(cache, at):
    return (cache.view(torch.uint8)[at].view(E4M3) if cache.dtype == E4M3 else cache[at]).float()


def _fused(fault):
    def step(
        query,
        key,
        value,
        key_cache,
        value_cache,
        slot_mapping,
        block_tables,
        seq_lens,
        sm_scale,
        k_descale=None,
        v_descale=None,
    ):
        assert key_cache.dtype != torch.int8, "the cache is fp8, or in the type of the query"
        kv_heads, size = key_cache.shape[2], key_cache.shape[1]
        scales = [
            torch.ones(kv_heads, 1) if s is None else s.view(kv_heads, 1) for s in (k_descale, v_descale)
        ]
        live = slot_mapping >= 0
        at = slot_mapping[live] // size, slot_mapping[live] % size
        for cache, new, scale in zip((key_cache, value_cache), (key, value), scales, strict=True):
            if cache.dtype == E4M3:
                new = new[live].float() * scale if fault == "append" else new[live].float() / scale
                cache.view(torch.uint8)[at] = new.clamp(-448, 448).to(E4M3).view(torch.uint8)
            else:
                cache[at] = new[live]
        of_k = scales[0][:1] if fault == "head" else scales[0]
        return _step(
            query,
            (key_cache, value_cache),
            (lambda at: of_k, lambda at: scales[1]),
            block_tables,
            seq_lens,
            sm_scale,
        )

    return step


fused_step, first_heads_scale, multiplying_append = _fused(""), _fused("head"), _fused("append")


def int8_only(query, key_cache, value_cache, k_scale_cache, v_scale_cache, block_tables, seq_lens, sm_scale):
    assert key_cache.dtype == torch.int8
    scales = [lambda at, pool=pool: pool[at][..., None] for pool in (k_scale_cache, v_scale_cache)]
    return _step(query, (key_cache, value_cache), scales, block_tables, seq_lens, sm_scale)


def with_kvcache(q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, softmax_scale=None):
    """[batch, seq, heads, dim], in a padded cache."""
    outputs = []
    for b, old in enumerate(cache_seqlens.tolist()):
        length = old if k is None else old + k.shape[1]
        if k is not None:
            k_cache[b, old:length], v_cache[b, old:length] = k[b], v[b]
        keys, values = k_cache[b, :length].float(), v_cache[b, :length].float()
        rows = [_attend(row, keys, values, softmax_scale or q.shape[-1] ** -0.5) for row in q[b]]
        outputs.append(torch.stack(rows))
    return torch.stack(outputs).to(q.dtype)


@torch.no_grad()
def attn_fwd(q, k, v, softmax_scale):
    """[batch, seq, heads, dim], and the LSE in base 2."""
    assert q.shape[2] == k.shape[2]
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * softmax_scale
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float())
    return out.to(q.dtype), scores.logsumexp(-1) / torch.tensor(2.0).log()


def attn_bwd(dout, q, k, v, o, softmax_lse, dq, dk, dv, softmax_scale):
    dout, q, k, v, o = (x.float().transpose(1, 2) for x in (dout, q, k, v, o))
    weights = (q @ k.mT * softmax_scale - softmax_lse[..., None] * torch.tensor(2.0).log()).exp()
    ds = weights * (dout @ v.mT - (dout * o).sum(-1, keepdim=True)) * softmax_scale
    for buffer, gradient in ((dq, ds @ k), (dk, ds.mT @ q), (dv, weights.mT @ dout)):
        buffer.copy_(gradient.transpose(1, 2))
