"""ONNX Runtime's `Attention` of opset 24 over a padded cache."""

from functools import cache

import onnxruntime
import torch
from onnx import helper

from fmha_harness import kernel

_DECLARED = {"precisions": "fp32", "devices": "cpu", "contiguous": True, "differentiable": False}
_NOT_EMPTY = {"query_lens": range(1, 2**31), "key_lens": range(1, 2**31)}


@kernel(**_NOT_EMPTY, **_DECLARED)
def padded(q, k, v, scale, kv_lens, causal=False, softcap=None):
    attributes = {"scale": float(scale), "is_causal": int(causal), "softcap": float(softcap or 0)}
    return _run("Attention", [q, k, v, None, None, None, kv_lens.long()], attributes)


@kernel(**_NOT_EMPTY, **_DECLARED)
def zeroed(q, k, v, scale, kv_lens, causal=False, softcap=None):
    """The same with zeros in the unused slots, since the fault that NaN there shows would hide any other."""
    unused = (torch.arange(k.shape[2]) >= kv_lens[:, None])[:, None, :, None]
    return padded(q, k.masked_fill(unused, 0), v.masked_fill(unused, 0), scale, kv_lens, causal, softcap)


def _run(operator, inputs, attributes):
    arrays = {f"in{at}": t.contiguous().numpy() for at, t in enumerate(inputs) if t is not None}
    types = tuple((name, helper.np_dtype_to_tensor_dtype(array.dtype)) for name, array in arrays.items())
    return torch.from_numpy(_session(operator, len(inputs), types, **attributes).run(None, arrays)[0])


@cache
def _session(operator, count, types, **attributes):
    names = [f"in{at}" if f"in{at}" in dict(types) else "" for at in range(count)]
    node = helper.make_node(operator, names, ["out"], **attributes)
    *inputs, out = (helper.make_tensor_value_info(*pair, None) for pair in (*types, ("out", types[0][1])))
    opsets = [helper.make_opsetid("", 24)]
    graph = helper.make_graph([node], operator, inputs, [out])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
