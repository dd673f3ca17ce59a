"""Two uses of ONNX Runtime's `Attention` that the `onnxruntime` adapter never makes."""

from functools import cache

import onnxruntime
import torch
from onnx import helper

from fmha_harness import kernel

_DECLARED = {"precisions": "fp32", "devices": "cpu", "contiguous": True, "differentiable": False}
_NOT_EMPTY = {"query_lens": range(1, 2**31), "key_lens": range(1, 2**31)}


@kernel(**_NOT_EMPTY, **_DECLARED)
def padded(q, k, v, scale, kv_lens, causal=False):
    """Over a padded cache. Every release multiplies the unused slots by 0, so they are cleared of NaN."""
    unused = (torch.arange(k.shape[2]) >= kv_lens[:, None])[:, None, :, None]
    inputs = {0: q, 1: k.masked_fill(unused, 0), 2: v.masked_fill(unused, 0), 6: kv_lens.long()}
    return _run(inputs, scale=float(scale), is_causal=int(causal))


@kernel(mask_mod=lambda b, h, i, j: j <= i, **_NOT_EMPTY, **_DECLARED)
def top_left(q, k, v, scale):
    """With no past, ONNX's causal mask starts at the top left."""
    return _run({0: q, 1: k, 2: v}, scale=float(scale), is_causal=1)


def _run(inputs, **attributes):
    arrays = {f"in{at}": tensor.contiguous().numpy() for at, tensor in inputs.items()}
    types = tuple((name, helper.np_dtype_to_tensor_dtype(array.dtype)) for name, array in arrays.items())
    names = tuple(f"in{at}" if at in inputs else "" for at in range(max(inputs) + 1))
    return torch.from_numpy(_session(names, types, **attributes).run(None, arrays)[0])


@cache
def _session(names, types, **attributes):
    node = helper.make_node("Attention", names, ["out"], **attributes)
    *inputs, out = (helper.make_tensor_value_info(*pair, None) for pair in (*types, ("out", types[0][1])))
    graph = helper.make_graph([node], "Attention", inputs, [out])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
