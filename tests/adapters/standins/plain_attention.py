"""What the stand-ins compute, in the GPU libraries' own terms and with nothing from the harness."""

import math

import torch


def require(condition, message):
    """A precondition that the real library checks."""
    if not condition:
        raise RuntimeError(message)


def attend(q, k, v, scale, causal, window, softcap, slopes=None, chunk=0, bias=None, sinks=None, drop=0):
    """One sequence, as [tokens, heads, dim]. A side of -1 is open. The LSE is [heads, tokens]."""
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    position, key = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    left, right = window[0], 0 if causal else window[1]
    if slopes is not None:
        assert slopes.dtype == torch.float32
        # flash-attn 2's causal kernel leaves the row out of it, which the softmax can't tell
        is_causal = right == 0 and left < 0
        scores = scores - slopes.double()[:, None, None] * (-key if is_causal else (position - key).abs())
    hidden = ((left >= 0) & (key < position - left)) | ((right >= 0) & (key > position + right))
    if chunk:
        hidden |= key // chunk != position // chunk
    scores = (scores if bias is None else scores + bias).masked_fill(hidden, -math.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    weights = (scores - lse[..., None]).exp().masked_fill(scores == -math.inf, 0)
    if drop:
        weights = weights * (torch.rand(weights.shape) >= drop) / (1 - drop)
    return torch.einsum("hqk,khd->qhd", weights, v).to(q.dtype), lse.float()


def split(packed, starts, longest=None):
    assert starts.dtype == torch.int32
    lengths = starts.diff().tolist()
    assert longest is None or (type(longest) is int and longest >= max(lengths))
    return packed.split(lengths)


def gather(pool, table, lengths):
    assert all(row.dtype == torch.int32 for row in (*table, lengths))
    return [pool[pages.long()].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]


def loaded_past(pool, table, lengths):
    """The rest of each sequence's last tile of V, for a library that multiplies it by weights of 0."""
    table = torch.arange(len(lengths), dtype=torch.int32)[:, None] if table is None else table
    tiles = gather(pool, table, (lengths + 127) // 128 * 128)
    return [values[length:] for values, length in zip(tiles, lengths, strict=True)]


def cached(qs, caches, news, table, lengths, cos, sin, interleaved, moves):
    """Rotate, append and gather, as flash-attn does. Unless it `moves`, all queries are at one place."""
    table = torch.arange(len(lengths), dtype=torch.int32)[:, None] if table is None else table
    size, qs = caches[0].shape[1], list(qs)
    if news[0] is None:
        assert cos is None
        return qs, *(gather(cache, table, lengths) for cache in caches)
    for b, (k, v) in enumerate(zip(*news, strict=True)):
        at = lengths[b] + torch.arange(len(k))
        if cos is not None:
            assert cos.dtype == sin.dtype == k.dtype
            assert cos.shape[1] % 8 == 0
            assert len(cos) >= table.shape[1] * size
            q_at = at if moves else at[:1]
            qs[b], k = (
                rotate(qs[b], cos[q_at], sin[q_at], interleaved),
                rotate(k, cos[at], sin[at], interleaved),
            )
        for cache, new in zip(caches, (k, v), strict=True):
            cache[table[b, at // size].long(), at % size] = new
    lengths = lengths + lengths.new_tensor([len(k) for k in news[0]])
    return qs, *(gather(cache, table, lengths) for cache in caches)


def rotate(x, cos, sin, interleaved):
    first = torch.arange(cos.shape[1]) * (2 if interleaved else 1)
    second = first + (1 if interleaved else cos.shape[1])
    turned = torch.complex(x[..., first].float(), x[..., second].float())
    turned = turned * torch.complex(cos.float(), sin.float())[:, None]
    x = x.clone()
    x[..., first], x[..., second] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return x


def flash(qs, ks, vs, *options, packed, sinks=None, empty=math.inf, past=None, drop=0):
    """A batch, with flash-attn's LSE: before version 4, +inf for a row that sees nothing."""
    members = zip(qs, ks, vs, strict=True)
    outs, lses = zip(*(attend(*qkv, *options, sinks=sinks, drop=drop) for qkv in members), strict=True)
    if past is not None:
        outs = [out + (0 * values).sum() for out, values in zip(outs, past, strict=True)]
    out, lse = (torch.cat(outs), torch.cat(lses, 1)) if packed else (torch.stack(outs), torch.stack(lses))
    return out, lse.masked_fill(lse == -math.inf, empty)
