"""Runs one operator of ONNX Runtime on torch's tensors."""

from functools import lru_cache

import onnxruntime
import torch
from onnx import helper

NOT_EMPTY = {"query_lens": range(1, 2**31), "key_lens": range(1, 2**31)}  # the operators raise on a 0
DECLARED = {"devices": "cpu", "contiguous": True, "differentiable": False}


def run(operator, inputs, in_place=(), **attributes):
    """`inputs` are by position. Those at `in_place` are also the further outputs, as a served cache is."""
    arrays = {f"in{at}": t.contiguous().numpy() for at, t in inputs.items() if t is not None}
    types = tuple((name, helper.np_dtype_to_tensor_dtype(array.dtype)) for name, array in arrays.items())
    session = _session(operator, types, in_place, **attributes)
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out")
    for at in in_place:
        binding.bind_ortvalue_output(f"out{at}", onnxruntime.OrtValue.ortvalue_from_numpy(arrays[f"in{at}"]))
    session.run_with_iobinding(binding)
    return torch.from_numpy(binding.get_outputs()[0].numpy().copy())


@lru_cache(maxsize=16, typed=True)
def _session(operator, types, in_place, **attributes):
    domain, _, operator = operator.rpartition(".")
    count = 1 + max(int(name[2:]) for name, _ in types)
    names = [f"in{at}" if f"in{at}" in dict(types) else "" for at in range(count)]
    outputs = ["out", *(f"out{at}" for at in in_place)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, domain=domain, **attributes)],
        operator,
        [helper.make_tensor_value_info(*pair, None) for pair in types],
        [helper.make_tensor_value_info(name, types[0][1], None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
