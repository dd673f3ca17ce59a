"""`memory_efficient_attention`, on [B, M, H, K] or on [B, M, G, H, K]."""

import torch
from plain_attention import attend

from .attn_bias import AttentionBias


def memory_efficient_attention(query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None):
    assert p == 0
    heads = query.shape[2:-1]
    assert heads == key.shape[2:-1] == value.shape[2:-1]
    mask, biases = attn_bias if isinstance(attn_bias, AttentionBias) else AttentionBias(), None
    if torch.is_tensor(attn_bias):
        assert attn_bias.shape == (len(query), *heads, query.shape[1], key.shape[1])
        assert all(stride % 8 == 0 for stride in attn_bias.stride()[:-1])
        biases = attn_bias.flatten(1, -3)
    members = mask.sequences(*(tensor.flatten(2, -2) for tensor in (query, key, value)))
    outs = [
        attend(*qkv, scale, False, mask.sides, 0, bias=None if biases is None else biases[b])[0]
        for b, qkv in enumerate(members)
    ]
    return torch.cat(outs).view(*query.shape[:-1], -1)
