"""ONNX Runtime's CPU operators: ONNX's `Attention` (opset 23), and its own `GroupQueryAttention`."""

from functools import lru_cache
from typing import Any

import onnxruntime
import torch
from onnx import helper
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band, band_mask
from fmha_harness.cases.geometry import masking, rotated_channels, sequence_groups

_DECLARED: dict[str, Any] = {
    "devices": "cpu",
    "contiguous": True,
    "differentiable": False,
}
_DOMAINS = {"Attention": "", "GroupQueryAttention": "com.microsoft"}
_OPSETS = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]


def _attention_refusal(case: FmhaArgs) -> str | None:
    if case.scale_bmm1 is not None and case.scale_bmm1 <= 0:
        return "Attention takes only a positive scale"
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
    bias: Tensor | None = None,
) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if causal and queries > keys:  # ONNX's diagonal starts at the length of the past, which can't be negative
        below = band_mask(queries, keys, (None, 0), q.device)
        mask, causal = below if mask is None else mask & below, False
    if bias is not None:  # it has one input for both
        mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
    past = keys - queries if causal else 0
    inputs = {"q": q, "k": k[:, :, past:], "v": v[:, :, past:], "mask": mask}
    if past:
        inputs |= {"past_k": k[:, :, :past], "past_v": v[:, :, :past]}
    return _run("Attention", inputs, scale=float(scale), softcap=float(softcap or 0), is_causal=int(causal))


def _gqa_refusal(case: FmhaArgs) -> str | None:
    if band(masking(case).causal, masking(case).window)[1] != 0:
        return "GroupQueryAttention is causal"
    if case.scale_bmm1 == 0:
        return "GroupQueryAttention reads a scale of 0 as its default"
    if case.head_dim % 8 or case.head_dim_v not in (None, case.head_dim):
        return "GroupQueryAttention needs dv = d, a multiple of 8"
    if any(not 0 < group.queries <= group.keys for group in sequence_groups(case)):
        return "GroupQueryAttention takes at least one query, and a new key with each"
    if case.rotary and (rotated_channels(case) % 16 or case.head_dim % 16):
        return "GroupQueryAttention rotates a multiple of 16 channels"
    if case.rotary and not case.append and any(group.queries < group.keys for group in sequence_groups(case)):
        return "GroupQueryAttention rotates only the new keys"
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
    kv_lens: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
) -> Tensor:
    (batch, queries, heads, _), (left, _) = q.shape, band(causal, window)
    lengths = torch.full((batch,), k.shape[1]) if kv_lens is None else kv_lens.long()
    appends = k_new is not None and v_new is not None
    pasts = lengths if appends else lengths - queries
    if k_new is None or v_new is None:  # the operator always appends, so it is given the last keys again
        last = (torch.arange(batch)[:, None], pasts[:, None] + torch.arange(queries))
        k_new, v_new = k[last], v[last]
    outputs = []
    # It continues a prompt only in a batch of one.
    for part in [slice(at, at + 1) for at in range(batch)] if queries > 1 and pasts.any() else [slice(None)]:
        past_k, past_v = (
            cache[part].transpose(1, 2).clone(memory_format=torch.contiguous_format) for cache in (k, v)
        )
        inputs = {
            "q": q[part].flatten(2),
            "k": k_new[part].flatten(2),
            "v": v_new[part].flatten(2),
            "past_k": past_k,
            "past_v": past_v,
            "last_keys": (pasts[part] + queries - 1).int(),
            "keys": (pasts[part].max() + queries).int(),
            "cos": rotary_cos,
            "sin": rotary_sin,
            **dict.fromkeys(("positions", "bias")),
            "sinks": sinks,
        }
        inputs |= {
            name: given.to(q.dtype) for name in ("cos", "sin", "sinks") if (given := inputs[name]) is not None
        }
        out = _run(
            "GroupQueryAttention",
            inputs,
            num_heads=heads,
            kv_num_heads=k.shape[2],
            scale=float(scale),
            softcap=float(softcap or 0),
            local_window_size=-1 if left is None else left + 1,  # it counts the query's own key
            do_rotary=int(rotary_cos is not None),
            rotary_interleaved=int(rotary_interleaved),
        )
        outputs.append(out)
        if appends:
            k[part], v[part] = past_k.transpose(1, 2), past_v.transpose(1, 2)
    return torch.cat(outputs).view(q.shape)


def _run(operator: str, inputs: dict[str, Tensor | None], **attributes: float) -> Tensor:
    """`inputs` are in the operator's order, with None for one that is left out."""
    arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items() if tensor is not None}
    names = tuple(name if name in arrays else "" for name in inputs)
    types = tuple(helper.np_dtype_to_tensor_dtype(array.dtype) for array in arrays.values())
    session = _session(operator, names, types, **attributes)
    binding = session.io_binding()
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out")
    for name in "kv" if _DOMAINS[operator] else "":  # one buffer for past and present, as in serving
        binding.bind_ortvalue_output(
            f"present_{name}", onnxruntime.OrtValue.ortvalue_from_numpy(arrays[f"past_{name}"])
        )
    session.run_with_iobinding(binding)
    return torch.from_numpy(binding.get_outputs()[0].numpy().copy())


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
