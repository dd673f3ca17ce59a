"""OpenVINO's `ScaledDotProductAttention` (opset 13) on its CPU plugin, asked for fp32 arithmetic."""

from functools import cache

import numpy as np
import openvino as ov
import torch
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
    if causal and (queries != keys or mask is not None or bias is not None):
        # Its own causal mask starts at the top left, and replaces any other.
        below = torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
        mask, causal = below if mask is None else mask & below, False
    if bias is not None:
        mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
    mask = torch.zeros(1, 1, queries, keys) if mask is None else mask
    arrays = [tensor.contiguous().numpy() for tensor in (q, k, v, mask)]
    return torch.from_numpy(_compiled(arrays[3].dtype, causal)([*arrays, np.float32(scale)])[0])
