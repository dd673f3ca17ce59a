"""ONNX Runtime's CPU operators: ONNX's `Attention` (opset 23), and its own `GroupQueryAttention`."""

from functools import lru_cache
from typing import Any

import onnxruntime
import torch
from onnx import helper
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band, band_mask
from fmha_harness.cases.geometry import masking, sequence_groups

_DECLARED: dict[str, Any] = {
    "devices": "cpu",
    "contiguous": True,
    "differentiable": False,
}
_DOMAINS = {"Attention": "", "GroupQueryAttention": "com.microsoft"}
_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]


def _attention_refusal(case: FmhaArgs) -> str | None:
    empty = any(0 in (group.queries, group.keys) for group in sequence_groups(case))
    return "Attention takes no empty sequence" if empty else None


# In fp16 it keeps the scores and the softmax in 16 bits.
@kernel(precisions=("fp32", "fp16_fp32"), level="O2", refuses=_attention_refusal, **_DECLARED)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if causal and queries > keys:  # ONNX's diagonal starts at the length of the past, which can't be negative
        below = band_mask(queries, keys, (None, 0), q.device)
        mask, causal = below if mask is None else mask & below, False
    past = keys - queries if causal else 0
    inputs = {"q": q, "k": k[:, :, past:], "v": v[:, :, past:], "mask": mask}
    if past:
        inputs |= {"past_k": k[:, :, :past], "past_v": v[:, :, :past]}
    return _run("Attention", inputs, scale=float(scale), softcap=float(softcap or 0), is_causal=int(causal))


def _gqa_refusal(case: FmhaArgs) -> str | None:
    if band(masking(case).causal, masking(case).window)[1] != 0:
        return "GroupQueryAttention is causal"
    if case.head_dim % 8 or case.head_dim_v not in (None, case.head_dim):
        return "GroupQueryAttention needs dv = d, a multiple of 8"
    if any(not 0 < group.queries <= group.keys for group in sequence_groups(case)):
        return "GroupQueryAttention takes at least one query, and a new key with each"
    if case.sinks and case.precision != "fp32":
        return "GroupQueryAttention takes its sinks in the type of its inputs, not in fp32"
    return None


@kernel(layout="bshd", precisions=("fp32", "fp16_fp32"), refuses=_gqa_refusal, **_DECLARED)
def gqa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    past, (left, _) = keys - queries, band(causal, window)
    if batch > 1 and past and queries > 1:  # the operator continues a prompt only in a batch of one
        members = zip(q.split(1), k.split(1), v.split(1), strict=True)
        return torch.cat([gqa(*member, scale, softcap, causal, window, sinks) for member in members])
    inputs = {
        "q": q.flatten(2),
        "k": k[:, past:].flatten(2),
        "v": v[:, past:].flatten(2),
        "past_k": k[:, :past].transpose(1, 2) if past else None,
        "past_v": v[:, :past].transpose(1, 2) if past else None,
        "last_keys": torch.full((batch,), keys - 1, dtype=torch.int32),
        "keys": torch.tensor(keys, dtype=torch.int32),
        **dict.fromkeys(("cos", "sin", "positions", "bias")),
        "sinks": sinks,
    }
    return _run(
        "GroupQueryAttention",
        inputs,
        num_heads=heads,
        kv_num_heads=kv_heads,
        scale=float(scale),
        softcap=float(softcap or 0),
        local_window_size=-1 if left is None else left + 1,  # it counts the query's own key
    ).view(q.shape)


def _run(operator: str, inputs: dict[str, Tensor | None], **attributes: float) -> Tensor:
    """`inputs` are in the operator's order, with None for one that is left out."""
    arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items() if tensor is not None}
    names = tuple(name if name in arrays else "" for name in inputs)
    types = tuple(helper.np_dtype_to_tensor_dtype(array.dtype) for array in arrays.values())
    session = _session(operator, names, types, **attributes)
    return torch.from_numpy(session.run(["out"], arrays)[0])


@lru_cache(maxsize=16, typed=True)
def _session(operator: str, names: tuple[str, ...], types: tuple[int, ...], **attributes: Any) -> Any:
    """A model of one node, with its shapes left open so that one session serves many cases."""
    outputs = ["out", "present_k", "present_v"] if "past_k" in names or _DOMAINS[operator] else ["out"]
    last = max(index for index, name in enumerate(names) if name)
    node = helper.make_node(operator, names[: last + 1], outputs, domain=_DOMAINS[operator], **attributes)
    given = zip(filter(None, names), types, strict=True)
    graph = helper.make_graph(
        [node],
        operator,
        [helper.make_tensor_value_info(name, element, None) for name, element in given],
        [helper.make_tensor_value_info(name, types[0], None) for name in outputs],
    )
    # onnx would write its own newest IR version, which an older runtime refuses.
    model = helper.make_model(graph, opset_imports=_OPSETS, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
