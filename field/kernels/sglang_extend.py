"""SGLang's Triton kernel for a chunk of a prompt on a cached prefix."""

import torch
from _engine import DECLARED
from _sglang import operator, slots_of, starts_of

from fmha_harness import kernel, masking, sequence_groups

_forward = operator("extend_attention").extend_attention_fwd


def _refusal(case):
    causal, window, *_ = masking(case)
    if any(group.queries > group.keys for group in sequence_groups(case)):
        return "each query's own key is in the chunk"
    if window and not (window[0] and (causal or window[1] == window[0])):
        return "its window has one size, above 0, which holds for both sides unless it is causal"
    return "it reads a scale of 0 as the default" if case.scale_bmm1 == 0 else None


@kernel(refuses=_refusal, contiguous=True, **DECLARED)
def attention(
    q,
    k,
    v,
    out,
    cu_seqlens_q,
    block_table,
    kv_lens,
    max_seqlen_q,
    scale,
    causal=False,
    window=None,
    softcap=None,
    sinks=None,
    return_lse=False,
):
    cached = kv_lens - cu_seqlens_q.diff()
    prefix, chunk = (
        slots_of(block_table, k.shape[1], *span) for span in ((0 * cached, cached), (cached, kv_lens))
    )
    k, v = k.flatten(0, 1), v.flatten(0, 1)
    lse = torch.full(q.shape[:2], torch.nan, device=q.device) if return_lse else None
    _forward(
        *(q, k[chunk], v[chunk], out, k, v, cu_seqlens_q, starts_of(cached), prefix),
        *(None, causal, None, max_seqlen_q, 1.0, 1.0, scale, softcap or 0.0),
        sliding_window_size=window[0] if window else -1,
        sinks=sinks,
        lse_extend=lse,
    )
    return (out, lse.T) if return_lse else out
