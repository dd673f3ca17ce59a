"""Two uses of ONNX Runtime's `Attention` that the `onnxruntime` adapter never makes."""

from _onnx import DECLARED, NOT_EMPTY, run

from fmha_harness import kernel


@kernel(precisions="fp32", finite_padding=True, **NOT_EMPTY, **DECLARED)
def padded(q, k, v, scale, kv_lens, causal=False):
    """Over a padded cache. Every release multiplies the unused slots by 0."""
    inputs = {0: q, 1: k, 2: v, 6: kv_lens.long()}
    return run("Attention", inputs, scale=float(scale), is_causal=int(causal))


@kernel(mask_mod=lambda b, h, i, j: j <= i, precisions="fp32", **NOT_EMPTY, **DECLARED)
def top_left(q, k, v, scale):
    """With no past, ONNX's causal mask starts at the top left."""
    return run("Attention", {0: q, 1: k, 2: v}, scale=float(scale), is_causal=1)
