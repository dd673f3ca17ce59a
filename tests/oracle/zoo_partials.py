"""A forward and a backward function, and attention that is merged from their partial results.

Each is a kernel by its name: `fmha-harness check tests/oracle/zoo_partials.py:ring --backward`.
"""

import math

import torch

from fmha_harness import kernel

SIZES = {"head_dims": [16, 64], "devices": "cpu"}


def _scores(q, k, scale, causal, offset):
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    ahead = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]
    offset = k.shape[2] - q.shape[2] if offset is None else offset
    return scores.masked_fill(causal & (ahead > offset), -math.inf)


def part_forward(q, k, v, scale, causal=False, offset=None):
    scores = _scores(q, k, scale, causal, offset)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1).nan_to_num()
    return (weights @ v.float().repeat_interleave(q.shape[1] // k.shape[1], 1)).to(q.dtype), lse


def part_backward(do, q, k, v, out, lse, scale, causal=False, offset=None, dlse=None, fault=""):
    group, do = q.shape[1] // k.shape[1], do.float()
    keys, values = (x.float().repeat_interleave(group, 1) for x in (k, v))
    weights = (
        _scores(q, k, scale, causal and fault != "mask_forgotten", offset)
        - lse.nan_to_num(neginf=0)[..., None]
    ).exp()
    delta = (do * out.float()).sum(-1)
    if dlse is not None:
        dlse = dlse[:, :1].expand_as(dlse) if fault == "dlse_of_first_head" else dlse
        delta = delta - dlse * {"dlse_ignored": 0, "dlse_negated": -1, "dlse_in_base_2": math.log(2)}.get(
            fault, 1
        )
    ds = (weights * (do @ values.mT - delta[..., None])).to(q.dtype).float()
    dk, dv = ds.mT @ q.float() * scale, weights.to(q.dtype).float().mT @ do
    dk, dv = (x.unflatten(1, (-1, group)).sum(2).to(q.dtype) for x in (dk, dv))
    return (ds @ keys * scale).to(q.dtype), dk, dv


def _pair(fault=""):
    def backward(do, q, k, v, out, lse, scale, causal=False, dlse=None):
        return part_backward(do, q, k, v, out, lse, scale, causal, dlse=dlse, fault=fault)

    return kernel(backward=backward, **SIZES)(
        lambda q, k, v, scale, causal=False: part_forward(q, k, v, scale, causal)
    )


class Part(torch.autograd.Function):
    @staticmethod
    def forward(context, q, k, v, scale, causal, offset, fault):
        out, lse = part_forward(q, k, v, scale, causal, offset)
        context.save_for_backward(q, k, v, out, lse)
        context.options, context.fault = (scale, causal, offset), fault
        return out, lse

    @staticmethod
    def backward(context, do, dlse):
        gradients = part_backward(do, *context.saved_tensors, *context.options, dlse, context.fault)
        return *gradients, None, None, None, None


def merged(parts, fault="", sinks=None):
    outs, sums = (torch.stack(column) for column in zip(*parts, strict=True))
    if sinks is not None:  # a part of its own, with no value
        times = 2 if fault == "sink_counted_twice" else 1
        outs = torch.cat([outs, torch.zeros_like(outs[:times])])
        sums = torch.cat([sums, sinks[:, None].expand_as(sums[:times])])
    if fault == "empty_part_is_plus_inf":
        sums = sums.nan_to_num(neginf=math.inf)
    is_empty = (sums == -math.inf).all(0)
    sums = sums.masked_fill(is_empty, 0)
    shares = (sums / math.log(2) if fault == "base_2_merged_as_base_e" else sums).softmax(0)
    return (outs.float() * shares[..., None]).sum(0), sums.logsumexp(0).masked_fill(is_empty, -math.inf)


def _ring(fault=""):
    """Three ranks hold the queries, and five runs of keys pass by each."""

    @kernel(allows="narrow_partials", **SIZES)
    def attention(q, k, v, scale, causal=False, return_lse=False):
        results, first_row = [], 0
        for rows in q.tensor_split(3, 2):
            parts, offset = [], first_row + k.shape[2] - q.shape[2]
            for keys, values in zip(k.tensor_split(5, 2), v.tensor_split(5, 2), strict=True):
                parts.append(Part.apply(rows, keys, values, scale, causal, offset, fault))
                offset -= keys.shape[2]
            results.append(merged(parts, fault))
            first_row += rows.shape[2]
        out, lse = (torch.cat(column, 2) for column in zip(*results, strict=True))
        return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)

    return attention


def _cascade(fault=""):
    """The cached prefix, and then the queries' own keys."""

    @kernel(allows="narrow_partials", **SIZES)
    def attention(q, k, v, scale, causal=False, sinks=None):
        cut = max(k.shape[2] - q.shape[2], 0)
        prefix = Part.apply(q, k[:, :, :cut], v[:, :, :cut], scale, False, None, "")
        suffix = Part.apply(q, k[:, :, cut:], v[:, :, cut:], scale, causal, None, "")
        return merged([prefix, suffix], fault, sinks)[0].to(q.dtype)

    return attention


CORRECT = {"pair": _pair(), "ring": _ring(), "cascade": _cascade()}
OF_MERGES = ("base_2_merged_as_base_e", "empty_part_is_plus_inf", "sink_counted_twice")
FAULTS = {
    **{
        name: _pair(name)
        for name in ("dlse_ignored", "dlse_negated", "dlse_in_base_2", "dlse_of_first_head", "mask_forgotten")
    },
    "ring_without_dlse": _ring("dlse_ignored"),
    **{name: _cascade(name) for name in OF_MERGES},
}
globals().update(CORRECT | FAULTS)
