"""onnxruntime 1.32.0 prints nan, but should print 1.0: the cache's second slot is not in use."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

q, k = np.ones((1, 1, 1, 8), np.float32), np.ones((1, 1, 2, 8), np.float32)
v = k.copy()
v[:, :, 1] = np.nan
node = helper.make_node("Attention", ["q", "k", "v", "", "", "", "lengths"], ["out"])
*inputs, out = (
    helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("q", "k", "v", "out")
)
inputs.append(helper.make_tensor_value_info("lengths", TensorProto.INT64, None))
graph = helper.make_graph([node], "attention", inputs, [out])
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
session = onnxruntime.InferenceSession(model.SerializeToString())
print(session.run(None, {"q": q, "k": k, "v": v, "lengths": np.array([1])})[0].mean())
