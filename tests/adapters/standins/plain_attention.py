"""What the stand-ins compute, in the GPU libraries' own terms and with nothing from the harness."""

import math

import torch


def attend(q, k, v, scale, causal, window, softcap, slopes=None, chunk=0, longest=0):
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
        is_causal = right == 0 and (left < 0 or left >= longest)
        scores = scores - slopes.double()[:, None, None] * (-key if is_causal else (position - key).abs())
    hidden = ((left >= 0) & (key < position - left)) | ((right >= 0) & (key > position + right))
    if chunk:
        hidden |= key // chunk != position // chunk
    scores = scores.masked_fill(hidden, -math.inf)
    out = torch.einsum("hqk,khd->qhd", scores.softmax(-1).masked_fill(hidden, 0), v)
    return out.to(q.dtype), scores.logsumexp(-1).float()


def split(packed, starts, longest=None):
    assert starts.dtype == torch.int32
    lengths = starts.diff().tolist()
    assert longest is None or (type(longest) is int and longest >= max(lengths))
    return packed.split(lengths)


def gather(pool, table, lengths):
    assert all(row.dtype == torch.int32 for row in (*table, lengths))
    return [pool[pages.long()].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]


def flash(qs, ks, vs, *options, packed):
    """A batch, with flash-attn's LSE: +inf for a row that sees nothing."""
    members, longest = zip(qs, ks, vs, strict=True), max(map(len, ks))
    outs, lses = zip(*(attend(*qkv, *options, longest=longest) for qkv in members), strict=True)
    out, lse = (torch.cat(outs), torch.cat(lses, 1)) if packed else (torch.stack(outs), torch.stack(lses))
    return out, lse.masked_fill(lse == -math.inf, math.inf)
