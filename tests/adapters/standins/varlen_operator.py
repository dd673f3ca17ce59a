"""Stands in for the CUDA operator behind torch's `varlen_attn`, so that the real function can run."""

from plain_attention import flash, gather, split


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, is_causal=False, scale=None, window_size=None,
    enable_gqa=False, seqused_k=None, block_table=None, num_splits=None,
):  # fmt: skip
    if block_table is None:
        kv = (split(tensor, cu_seq_k, max_k) for tensor in (key, value))
    else:
        assert key.shape[1] % 256 == 0
        kv = (gather(pool, block_table, seqused_k) for pool in (key, value))
    return *flash(split(query, cu_seq_q, max_q), *kv, scale, is_causal, window_size, 0, packed=True), None
