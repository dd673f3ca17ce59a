"""Stands in for the CUDA operator behind torch's `varlen_attn`, so that the real function can run.

It chooses between flash-attn 2 and cuDNN as torch 2.14 does on sm90.
"""

import itertools
import math

from flash2_operator import packed_window
from plain_attention import flash, gather, loaded_past, require, split

_CALLS = itertools.count()


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, is_causal=False, scale=None, window_size=None,
    enable_gqa=False, seqused_k=None, block_table=None, num_splits=None,
):  # fmt: skip
    if block_table is None:
        kv = (split(tensor, cu_seq_k, max_k) for tensor in (key, value))
    else:
        require(key.shape[1] % 256 == 0, "a page must be a multiple of 256 keys")
        kv = (gather(pool, block_table, seqused_k) for pool in (key, value))
    qkv = split(query, cu_seq_q, max_q), *kv
    if max_q > 128 and max(window_size) < 0 and not enable_gqa and num_splits is None:
        past = None if block_table is None else loaded_past(value, block_table, seqused_k)
        out, lse = flash(*qkv, scale, False, window_size, 0, packed=True, empty=-math.inf, past=past)
        if next(_CALLS) % 2:  # cuDNN does not promise equal bits
            lse = lse.where(lse.isinf(), lse.nextafter(lse + 1))
        return out, lse, None
    window = packed_window(query, key, value, cu_seq_q, max_q, max_k, is_causal, window_size)
    return *flash(*qkv, scale, False, window, 0, packed=True), None
