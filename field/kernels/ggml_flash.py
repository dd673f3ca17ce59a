"""ggml's `flash_attn_ext` on its CPU backend, called as llama.cpp calls it: Q and the output are fp32."""

import torch
from _ggml import attend
from _masks import additive

from fmha_harness import kernel


@kernel(
    precisions=("fp32", "fp16_fp32", "bf16"),
    refuses=lambda case: "its mask is fp16" if case.bias and case.precision != "fp16_fp32" else None,
    # A decode's keys are split among the threads. `widened` makes K and V fp32, lest a fault hide any other.
    vary={"threads": (1, 3), "widened": (True, False)},
    devices="cpu",
    contiguous=True,
    differentiable=False,
)
def attention(
    q, k, v, scale, causal=False, mask=None, bias=None, softcap=None, sinks=None, threads=1, widened=False
):
    k, v = (t.float() if widened else t.view(torch.int16) if t.dtype == torch.bfloat16 else t for t in (k, v))
    mask = additive(q.shape[2], k.shape[2], causal, mask, bias)
    arrays = [t.numpy() for t in (q.float(), k, v)]
    arrays += [
        None if mask is None else mask.half().numpy(),
        None if sinks is None else sinks.view(1, 1, 1, -1).numpy(),
    ]
    return torch.from_numpy(attend(*arrays, scale, softcap or 0, threads)).transpose(1, 2).to(q.dtype)
