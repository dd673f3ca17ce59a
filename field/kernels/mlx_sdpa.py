"""MLX's `fast.scaled_dot_product_attention`. On a CPU that is its unfused fallback."""

import mlx.core as mx
import numpy as np
import torch
from _masks import merged

from fmha_harness import kernel

_TYPES = {torch.float32: mx.float32, torch.float16: mx.float16, torch.bfloat16: mx.bfloat16}


def _array(tensor):
    if tensor is None or tensor.dtype == torch.bool:
        return tensor if tensor is None else mx.array(tensor.numpy())
    return mx.array(tensor.float().numpy()).astype(_TYPES[tensor.dtype])


@kernel(
    precisions=("fp32", "fp16_fp32", "bf16"),
    allows="narrow_scores",  # the fallback is matmul, softmax, matmul, each in the input type
    empty_rows="undefined",  # the mean of V under a boolean mask, NaN under an additive one
    devices="cpu",
    contiguous=True,
    differentiable=False,
)
def attention(q, k, v, scale, causal=False, mask=None, bias=None, sinks=None):
    own = causal and mask is None and bias is None
    out = mx.fast.scaled_dot_product_attention(
        *map(_array, (q, k, v)),
        scale=scale,
        mask="causal" if own else _array(merged(q.shape[2], k.shape[2], causal, mask, bias)),
        **({} if sinks is None else {"sinks": _array(sinks.to(q.dtype))}),
    )
    return torch.from_numpy(np.array(out.astype(mx.float32))).to(q.dtype)
