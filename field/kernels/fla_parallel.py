"""flash-linear-attention's causal softmax attention, forward and backward."""

from importlib.metadata import version

from _engine import DECLARED, load

from fmha_harness import kernel

_forward = load("fla.ops.attn.parallel", {"fla": {"__version__": version("fla-core")}}).parallel_attn


@kernel(
    layout=("bshd", "thd"),
    tiles=(32, 128),
    always_causal=True,
    equal_lengths=True,
    refuses=lambda case: "its keys have at most 256 channels" if case.head_dim > 256 else None,
    **DECLARED | {"differentiable": True},
)
def attention(q, k, v, scale, cu_seqlens_q=None, cu_seqlens_kv=None, window=None, sinks=None):
    size = window[0] + 1 if window and window[0] is not None else None
    if cu_seqlens_q is None:
        return _forward(q, k, v, scale=scale, window_size=size, sink_bias=sinks)
    return _forward(q[None], k[None], v[None], None, scale, size, cu_seqlens_q, sink_bias=sinks)[0]
