"""Kernels that are right by a named allowance, and by no less. Each is a kernel by that name."""

import math

import torch

from fmha_harness import kernel

DECLARED = {"devices": "cpu", "precisions": ("fp16_fp32", "bf16", "fp32")}


def cut_to_tf32(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def technique(name, **declared):
    @kernel(**DECLARED | declared)
    def attention(q, k, v, scale, causal=False, softcap=None, return_lse=False):
        dtype, operand = q.dtype, cut_to_tf32 if name == "tf32" else lambda x: x
        if name == "split_scale":
            q, k, scale = q * math.copysign(abs(scale) ** 0.5, scale), k * abs(scale) ** 0.5, 1.0
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
        scores = operand(q.float()) @ operand(k).mT
        scores = (scores.to(dtype) * scale).float() if name == "narrow_scores" else scores * scale
        if softcap:
            tanh = (scores / softcap).tanh()
            scores = softcap * tanh * (1 + 2**-11 * (scores * 37).sin() * (name == "approximate_tanh"))
        if causal:
            visible = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[2] - q.shape[2])
            scores = scores.masked_fill(~visible, -math.inf)
        size = 256 if name == "narrow_partials" else max(k.shape[2], 1)
        parts = list(zip(scores.split(size, 3), v.split(size, 2), strict=True))
        sums = torch.stack([part.logsumexp(-1) for part, _ in parts])
        outs = torch.stack(
            [operand(part.softmax(-1).nan_to_num()) @ operand(values) for part, values in parts]
        )
        outs = outs.to(dtype).float() if name == "narrow_partials" else outs
        out = (outs * sums.softmax(0).nan_to_num()[..., None]).sum(0).to(dtype)
        if name == "empty_rows":
            out[sums.logsumexp(0) == -math.inf] = math.nan
        return (out, sums.logsumexp(0)) if return_lse else out

    return attention


NAMES = ("narrow_partials", "approximate_tanh", "tf32", "split_scale", "narrow_scores")


def __getattr__(name):
    if name not in NAMES:
        raise AttributeError(name)
    return technique(name, allows=name)
