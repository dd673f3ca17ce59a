"""Two uses of ONNX Runtime's `Attention` that the `onnxruntime` adapter never makes."""

import torch
from _onnx import DECLARED, NOT_EMPTY, run

from fmha_harness import kernel


@kernel(precisions="fp32", **NOT_EMPTY, **DECLARED)
def padded(q, k, v, scale, kv_lens, causal=False):
    """Over a padded cache. Every release multiplies the unused slots by 0, so they are cleared of NaN."""
    unused = (torch.arange(k.shape[2]) >= kv_lens[:, None])[:, None, :, None]
    inputs = {0: q, 1: k.masked_fill(unused, 0), 2: v.masked_fill(unused, 0), 6: kv_lens.long()}
    return run("Attention", inputs, scale=float(scale), is_causal=int(causal))


@kernel(mask_mod=lambda b, h, i, j: j <= i, precisions="fp32", **NOT_EMPTY, **DECLARED)
def top_left(q, k, v, scale):
    """With no past, ONNX's causal mask starts at the top left."""
    return run("Attention", {0: q, 1: k, 2: v}, scale=float(scale), is_causal=1)
