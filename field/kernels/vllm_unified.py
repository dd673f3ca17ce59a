"""vLLM's unified Triton kernel over a paged cache, with its split-KV decode."""

import torch
from _engine import DECLARED
from _vllm import operator

from fmha_harness import kernel, masking, sequence_groups

_forward = operator("triton_unified_attention").unified_attention


def _refusal(case):
    causal, window, *_ = masking(case)
    if any(group.queries > group.keys for group in sequence_groups(case)):
        return "each query's own key is in the cache"
    if not causal and (window or case.alibi_non_causal):
        return "its window has one size, and its ALiBi no absolute value: they match ours only if causal"
    return None


@kernel(refuses=_refusal, equal_head_dims=True, tiles=(16, 32), vary={"segments": (0, 4)}, **DECLARED)
def attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    block_table,
    kv_lens,
    max_seqlen_q,
    max_seqlen_kv,
    scale,
    causal=False,
    window=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    segments=0,
):
    left = window[0] if window and window[0] is not None else -1
    rows = (*q.shape[:2], segments)
    split = {
        "seq_threshold_3D": 128,
        "num_par_softmax_segments": segments,
        "softmax_segm_output": torch.full((*rows, 1 << (q.shape[2] - 1).bit_length()), torch.nan),
        "softmax_segm_max": torch.full(rows, torch.nan),
        "softmax_segm_expsum": torch.full(rows, torch.nan),
    }
    _forward(
        *(q, k, v, out, cu_seqlens_q, max_seqlen_q, kv_lens, max_seqlen_kv, scale, causal, (left, 0)),
        *(block_table, softcap or 0, None, None, None),
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        **(split if segments else {}),
    )
