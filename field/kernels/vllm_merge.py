"""vLLM's Triton merge of a prefix's and a suffix's results. Those come from plain torch."""

import math

import torch
from _vllm import operator

from fmha_harness import kernel

_merge = operator("triton_merge_attn_states").merge_attn_states


def _part(q, k, v, scale, causal, empty):
    """As [tokens, heads, dim] and [heads, tokens]. `empty` is the LSE of a row that sees no key."""
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) * scale
    if causal:
        scores += torch.full_like(scores, -math.inf).triu(k.shape[1] - q.shape[1] + 1)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v)
    lse = scores.logsumexp(-1).nan_to_num(neginf=empty).transpose(0, 1)
    return out.to(q.dtype).flatten(0, 1).contiguous(), lse.flatten(1).contiguous()


# flash-attn 2 marks an empty part with +inf, and flash-attn 3 with -inf.
@kernel(layout="bshd", allows="narrow_partials", differentiable=False, vary={"empty": (-math.inf, math.inf)})
def attention(q, k, v, scale, causal=False, return_lse=False, empty=-math.inf):
    cut = max(k.shape[1] - q.shape[1], 0)
    prefix = _part(q, k[:, :cut], v[:, :cut], scale, False, empty)
    suffix = _part(q, k[:, cut:], v[:, cut:], scale, causal, empty)
    out, lse = map(torch.empty_like, prefix)
    _merge(out, *prefix, *suffix, lse if return_lse else None)
    out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (out, lse) if return_lse else out
