"""Attention in float64, a block of rows at a time, so that memory is linear in the length."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.masks import visibility
from fmha_harness.oracle.problem import Problem

_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}
"""The most scores, or converted elements of K or V, in one temporary."""

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Block:
    """Some rows of some heads, against all keys, as [batch, KV head, head in its group, row, ...]."""

    index: tuple[slice, slice, slice]
    """Of its sequences, its query heads, and its place among the rows asked for."""
    q: Tensor
    k: Tensor
    v: Tensor
    """K and V are [batch, KV head, key, dim], and still in the input format."""
    raw: Tensor
    """scale * q.k"""
    scores: Tensor
    """After the softcap and ALiBi; not masked."""
    visible: Tensor
    slopes: Tensor | None
    weights: Tensor
    """Before dropout."""
    keep: Tensor | None
    """Dropout's factor on each weight."""
    sink_weight: Tensor
    lse: Tensor
    out: Tensor

    def dropped(self, values: Tensor) -> Tensor:
        return values if self.keep is None else values * self.keep


def blocks(
    problem: Problem, inputs: Inputs, batch: Batch, rows: Tensor, *, holds_keys: bool = False
) -> Iterator[Block]:
    """All rows of some heads come together. `holds_keys` leaves room for tensors of K's size in float64."""
    group, keys = problem.heads // problem.kv_heads, batch.k.shape[2]
    room = max(1, _BLOCK_ELEMENTS[rows.device.type] // (group * max(keys, problem.d, problem.dv)))
    spans = []
    most_heads = _BLOCK_ELEMENTS[rows.device.type] // (max(keys, 1) * max(problem.d, problem.dv))
    for size in (len(rows), problem.kv_heads, len(batch.q)):
        step = max(1, min(size, room))
        spans.append([slice(start, start + step) for start in range(0, size, step)])
        room //= step
        if holds_keys and len(spans) == 1:
            room = min(room, most_heads)
    for sequences, kv_heads, span in product(*reversed(spans)):
        heads = slice(kv_heads.start * group, kv_heads.stop * group)
        yield _block(problem, inputs, batch, rows[span], (sequences, heads, span), kv_heads)


def _block(
    problem: Problem,
    inputs: Inputs,
    batch: Batch,
    rows: Tensor,
    index: tuple[slice, slice, slice],
    kv_heads: slice,
) -> Block:
    sequences, heads, _ = index
    queries, keys, group = batch.q.shape[2], batch.k.shape[2], problem.heads // problem.kv_heads

    def per_head(values: Tensor) -> Tensor:
        return values[heads].double().view(1, -1, group, 1, 1)

    q = batch.q[sequences, heads][:, :, rows].double().unflatten(1, (-1, group))
    k, v = batch.k[sequences, kv_heads], batch.v[sequences, kv_heads]
    scores = raw = against_keys(q * problem.scale, k)
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    slopes = None if inputs.slopes is None else per_head(inputs.slopes)
    if slopes is not None:
        distance = rows[:, None] + (keys - queries) - torch.arange(keys, device=rows.device)
        scores = scores - slopes * distance.abs()
    visible = visibility(problem.masking, rows, queries, keys)
    if batch.mask is not None:
        visible = visible & batch.mask[sequences, heads][:, :, rows].unflatten(1, (-1, group))

    masked = scores.where(visible, -math.inf)
    sink = q.new_full((), -math.inf) if inputs.sinks is None else per_head(inputs.sinks)
    top = (masked.amax(-1, keepdim=True) if keys else q.new_full((*q.shape[:-1], 1), -math.inf)).maximum(sink)
    top = top.nan_to_num(neginf=0.0)
    weights, sink_weight = _exp(masked.sub_(top)), _exp(sink - top)
    total = weights.sum(-1, keepdim=True) + sink_weight
    divisor = total.clamp(min=1)  # only an empty row's total is below 1
    weights /= divisor
    keep = None
    if batch.kept is not None:
        keep = batch.kept[index].unflatten(1, (-1, group)).double() / problem.keep_rate
    return Block(
        index=index,
        q=q,
        k=k,
        v=v,
        raw=raw,
        scores=scores,
        visible=visible,
        slopes=slopes,
        weights=weights,
        keep=keep,
        sink_weight=sink_weight / divisor,
        lse=top + total.log(),
        out=over_values(weights if keep is None else weights * keep, v),
    )


def _exp(exponents: Tensor) -> Tensor:
    """Zero below e^-200, far under any format's range. Underflow and subnormals are slow on a CPU."""
    negligible = exponents < -200
    return exponents.clamp_(min=-200).exp_().masked_fill_(negligible, 0)


def against_keys(rows: Tensor, k: Tensor, transform: Transform | None = None) -> Tensor:
    """[..., row, dim] times the keys, giving [..., row, key]."""
    parts = [rows.flatten(2, 3) @ part.mT for _, part in _in_float64(k, transform)]
    return torch.unflatten(parts[0] if len(parts) == 1 else torch.cat(parts, -1), 2, rows.shape[2:4])


def over_values(weights: Tensor, v: Tensor, transform: Transform | None = None) -> Tensor:
    """[..., row, key] times the values, giving [..., row, dim]."""
    first, *rest = (weights.flatten(2, 3)[..., keys] @ part for keys, part in _in_float64(v, transform))
    return torch.unflatten(sum(rest, first), 2, weights.shape[2:4])


def _in_float64(tensor: Tensor, transform: Transform | None) -> Iterator[tuple[slice, Tensor]]:
    batch, heads, keys, dim = tensor.shape
    step = max(256, _BLOCK_ELEMENTS[tensor.device.type] // (8 * batch * heads * dim))  # stays in the cache
    for start in range(0, max(keys, 1), step):
        part = tensor[:, :, start : start + step].to(torch.float64, copy=True)
        yield slice(start, start + step), transform(part) if transform else part
