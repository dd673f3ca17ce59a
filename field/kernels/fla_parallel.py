"""flash-linear-attention's causal softmax attention, forward and backward."""

from importlib.metadata import version

from _engine import DECLARED, load

from fmha_harness import kernel, masking, sequence_groups

_forward = load("fla.ops.attn.parallel", {"fla": {"__version__": version("fla-core")}}).parallel_attn


def _refusal(case):
    causal, window, *_ = masking(case)
    if not causal and (window is None or window[1] != 0):
        return "it is causal"
    if any(group.queries != group.keys for group in sequence_groups(case)):
        return "it takes one length for a sequence's queries and keys"
    return "its keys have at most 256 channels" if case.head_dim > 256 else None


@kernel(layout=("bshd", "thd"), tiles=(32, 128), refuses=_refusal, **DECLARED | {"differentiable": True})
def attention(q, k, v, scale, cu_seqlens_q=None, cu_seqlens_kv=None, causal=False, window=None, sinks=None):
    size = window[0] + 1 if window and window[0] is not None else None
    if cu_seqlens_q is None:
        return _forward(q, k, v, scale=scale, window_size=size, sink_bias=sinks)
    return _forward(q[None], k[None], v[None], None, scale, size, cu_seqlens_q, sink_bias=sinks)[0]
