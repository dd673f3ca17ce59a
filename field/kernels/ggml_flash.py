"""ggml's `flash_attn_ext` on its CPU backend, called as llama.cpp calls it: Q and the output are fp32."""

import ctypes

import _ggml as ggml
import torch
from _masks import additive

from fmha_harness import kernel

_TYPES = {torch.float32: ggml.F32, torch.float16: ggml.F16, torch.bfloat16: ggml.BF16}


def _tensor(context, values):
    if values is None:
        return None
    values = values.contiguous()
    tensor = ggml.new_tensor(context, _TYPES[values.dtype], *reversed(values.shape))
    ctypes.memmove(ggml.data(tensor), values.data_ptr(), values.nbytes)
    return tensor


@kernel(
    precisions=("fp32", "fp16_fp32", "bf16"),
    refuses=lambda case: "its mask is fp16" if case.bias and case.precision != "fp16_fp32" else None,
    vary={"threads": (1, 3)},  # a decode's keys are split among them
    devices="cpu",
    contiguous=True,
    differentiable=False,
)
def attention(q, k, v, scale, causal=False, mask=None, bias=None, softcap=None, sinks=None, threads=1):
    mask = additive(q.shape[2], k.shape[2], causal, mask, bias)
    out = torch.empty(len(q), q.shape[2], q.shape[1], v.shape[3])
    inputs = (q.float(), k, v, mask if mask is None else mask.half())
    size = sum(t.nbytes for t in (*inputs, out) if t is not None) + 2**23
    context = ggml.init(ggml.Memory(size))
    node = ggml.flash_attn_ext(context, *(_tensor(context, t) for t in inputs), scale, 0, softcap or 0)
    ggml.set_precision(node, ggml.PRECISION_F32)
    ggml.add_sinks(node, _tensor(context, sinks if sinks is None else sinks[None, None, None]))
    graph = ggml.new_graph(context)
    ggml.build_forward(graph, node)
    ggml.compute(context, graph, threads)
    ctypes.memmove(out.data_ptr(), ggml.data(node), out.nbytes)
    ggml.free(context)
    return out.transpose(1, 2).to(q.dtype)
