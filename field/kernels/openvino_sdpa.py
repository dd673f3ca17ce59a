"""OpenVINO's `ScaledDotProductAttention` (opset 13) on its CPU plugin, asked for fp32 arithmetic."""

from functools import cache

import numpy as np
import openvino as ov
import torch
from _masks import merged
from openvino import opset13

from fmha_harness import kernel


@cache
def _compiled(mask_type, causal):
    q, k, v = (opset13.parameter([-1] * 4, np.float32) for _ in "qkv")
    mask, scale = opset13.parameter([-1] * 4, mask_type), opset13.parameter([], np.float32)
    node = opset13.scaled_dot_product_attention(q, k, v, mask, scale, causal=causal)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return ov.Core().compile_model(ov.Model([node], [q, k, v, mask, scale]), "CPU", settings)


# A row that sees no key gives NaN; with no keys at all, the output is left unwritten.
@kernel(precisions="fp32", devices="cpu", contiguous=True, differentiable=False, empty_rows="undefined")
def attention(q, k, v, scale, causal=False, mask=None, bias=None):
    queries, keys = q.shape[2], k.shape[2]
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))  # it only broadcasts heads
    # Its own causal mask starts at the top left, and replaces any other.
    own = causal and queries == keys and mask is None and bias is None
    mask = merged(queries, keys, causal and not own, mask, bias)
    mask = torch.zeros(1, 1, queries, keys) if mask is None else mask
    arrays = [tensor.contiguous().numpy() for tensor in (q, k, v, mask)]
    return torch.from_numpy(_compiled(arrays[3].dtype, own)([*arrays, np.float32(scale)])[0])
