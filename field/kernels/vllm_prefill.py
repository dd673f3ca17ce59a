"""vLLM's Triton kernel for prompts without a cache, and for encoders."""

from _engine import DECLARED
from _vllm import operator

from fmha_harness import kernel, masking

_forward = operator("triton_prefill_attention").context_attention_fwd


def _refusal(case):
    causal, window, *_ = masking(case)
    is_zero = window and (window[0] == 0 or (window[1] == 0 and not causal))
    return "it reads a window's side of 0 as open" if is_zero else None


@kernel(refuses=_refusal, equal_lengths=True, equal_head_dims=True, **DECLARED)
def attention(
    q, k, v, out, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, scale, causal=False, window=None, sinks=None
):
    starts, lengths = cu_seqlens_q[:-1], cu_seqlens_q.diff()
    _forward(q, k, v, out, starts, lengths, max_seqlen_q, causal, scale, *window or (None, None), sinks)
