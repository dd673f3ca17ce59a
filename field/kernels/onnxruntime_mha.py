"""ONNX Runtime's own `MultiHeadAttention`. Without a mask or bias, that is MLAS's flash attention."""

from _masks import additive
from _onnx import DECLARED, NOT_EMPTY, run

from fmha_harness import kernel


@kernel(
    layout="bshd",
    precisions="fp32",
    group_sizes=1,
    refuses=lambda case: "a scale of 0 asks for its default" if case.scale_bmm1 == 0 else None,
    empty_rows="undefined",  # NaN
    **NOT_EMPTY,
    **DECLARED,
)
def attention(q, k, v, scale, causal=False, mask=None, bias=None):
    queries, heads, keys = q.shape[1], q.shape[2], k.shape[1]
    own = causal and queries == keys  # otherwise its diagonal needs the earlier keys as a past
    inputs = {0: q.flatten(2), 1: k.flatten(2), 2: v.flatten(2)}
    inputs[5] = additive(queries, keys, causal and not own, mask, bias)
    settings = {"num_heads": heads, "scale": float(scale), "unidirectional": int(own)}
    return run("com.microsoft.MultiHeadAttention", inputs, **settings).unflatten(2, (heads, -1))
