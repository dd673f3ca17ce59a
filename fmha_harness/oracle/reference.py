"""Attention in float64, a block of rows at a time, so that memory is linear in the length."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.tile import Tile
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.problem import Problem

_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}
"""The most scores, or converted elements of K or V, in one temporary."""

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Block:
    """Some rows of some heads, against all keys, as [batch, KV head, head in its group, row, ...]."""

    index: tuple[slice, slice, slice]
    """Of its sequences, its query heads, and its place among the rows asked for."""
    tile: Tile
    q: Tensor
    k: Tensor
    v: Tensor
    """K and V are [batch, KV head, key, dim], and in the input format unless a feature has turned them."""
    raw: Tensor
    """scale * q.k"""
    steps: list[tuple[Feature, Tensor, Tensor]]
    """Each feature that changed the scores, with those before and after."""
    scores: Tensor
    """After those; finite, and not masked."""
    visible: Tensor
    weights: Tensor
    """Before dropout."""
    keep: Tensor | None
    """Dropout's factor on each weight."""
    extra_weight: Tensor
    """That of the logit which has no value."""
    lse: Tensor
    out: Tensor

    @cached_property
    def keys_seen(self) -> Tensor:
        """For each row, or fewer if they are alike."""
        return self.visible.sum(-1, keepdim=True, dtype=torch.int32).double()

    @cached_property
    def lse_size(self) -> Tensor:
        return self.lse.nan_to_num(neginf=0.0).abs_()

    def dropped(self, values: Tensor) -> Tensor:
        return values if self.keep is None else values * self.keep

    def of_rows(self, picked: Tensor) -> Block:
        """Some of its rows, by their places in the block. `index` is still that of the whole."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor if tensor.dim() < 2 or tensor.shape[-2] == 1 else tensor[..., picked, :]

        by_row = ("q", "raw", "scores", "visible", "weights", "keep", "extra_weight", "lse", "out")
        parts: dict[str, Any] = {
            name: cut(part) for name in by_row if (part := getattr(self, name)) is not None
        }
        steps = [(feature, cut(before), cut(after)) for feature, before, after in self.steps]
        return replace(self, tile=replace(self.tile, rows=self.tile.rows[picked]), steps=steps, **parts)


def blocks(
    problem: Problem,
    batch: Batch,
    rows: Tensor,
    *,
    holds_keys: bool = False,
    dtype: torch.dtype = torch.float64,
) -> Iterator[Block]:
    """All rows of some heads come together. `holds_keys` leaves room for tensors of K's size in float64."""
    group, keys = problem.heads // problem.kv_heads, batch.k.shape[2]
    room = max(1, _BLOCK_ELEMENTS[rows.device.type] // (group * max(keys, problem.d, problem.dv)))
    spans = []
    most_heads = _BLOCK_ELEMENTS[rows.device.type] // (max(keys, 1) * max(problem.d, problem.dv))
    for size in (len(rows), problem.kv_heads, len(batch.q)):
        step = max(1, min(size, room))
        spans.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        room //= step
        if holds_keys and len(spans) == 1:
            room = min(room, most_heads)
    whole, (q, k) = batch.tile(problem, rows), batch.transformed_qk(problem, batch.q, batch.k)
    for sequences, kv_heads, span in product(*reversed(spans)):
        tile = replace(whole, rows=rows[span], sequences=sequences, kv_heads=kv_heads)
        index = (sequences, tile.heads, span)
        own_q = q[sequences, tile.heads].index_select(2, tile.rows).to(dtype).unflatten(1, (-1, group))
        own_k, v = k[sequences, kv_heads], batch.v[sequences, kv_heads]
        raw = against_keys(own_q * problem.scale, own_k)
        steps, scores, visible = list(tile.steps(raw)), raw, tile.visible()
        if steps and (hidden := (scores := steps[-1][2]) == -math.inf).any():
            scores, visible = scores.masked_fill_(hidden, 0), visible & ~hidden
        keep = None
        if batch.kept is not None and batch.kept_rows is not None:
            kept = batch.kept[sequences, tile.heads][:, :, torch.searchsorted(batch.kept_rows, tile.rows)]
            keep = kept.unflatten(1, (-1, group)).to(dtype) / problem.keep_rate
        weights, extra_weight, lse = softmax(scores, visible, tile.extra_logit())
        yield Block(
            index=index,
            tile=tile,
            q=own_q,
            k=own_k,
            v=v,
            raw=raw,
            steps=steps,
            scores=scores,
            visible=visible,
            weights=weights,
            keep=keep,
            extra_weight=extra_weight,
            lse=lse,
            out=over_values(weights if keep is None else weights * keep, v),
        )


def row_tiles(problem: Problem, batch: Batch) -> Iterator[Tile]:
    """All rows of all heads, so few at a time that their mask is small."""
    sequences, queries, keys = batch.group
    step = max(1, 16 * _BLOCK_ELEMENTS[batch.q.device.type] // max(sequences * problem.heads * keys, 1))
    return (batch.tile(problem, rows) for rows in torch.arange(queries, device=batch.q.device).split(step))


def softmax(scores: Tensor, visible: Tensor, extra: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of the keys, that of the extra logit, and the LSE."""
    masked = scores.where(visible, -math.inf)
    top = masked.amax(-1, keepdim=True) if masked.shape[-1] else masked.sum(-1, keepdim=True) - math.inf
    top = top.maximum(extra := extra.to(top.dtype)).nan_to_num(neginf=0.0)
    weights, extra_weight = _exp(masked.sub_(top)), _exp(extra - top)
    total = weights.sum(-1, keepdim=True) + extra_weight
    divisor = total.clamp(min=1)  # only an empty row's total is below 1
    return weights.div_(divisor), extra_weight / divisor, top + total.log()


def _exp(exponents: Tensor) -> Tensor:
    """Zero below e^-200, far under any format's range, or in fp32 e^-60. Subnormals are slow on a CPU."""
    least = -200 if exponents.dtype == torch.float64 else -60
    return torch.threshold_(exponents.clamp_(min=least - 1).exp_(), math.exp(least), 0)


def against_keys(rows: Tensor, k: Tensor, transform: Transform | None = None) -> Tensor:
    """[..., row, dim] times the keys, giving [..., row, key] in the type of the rows."""
    parts = [rows.flatten(2, 3) @ part.mT for _, part in _converted(k, rows.dtype, transform)]
    return torch.unflatten(parts[0] if len(parts) == 1 else torch.cat(parts, -1), 2, rows.shape[2:4])


def over_values(weights: Tensor, v: Tensor, transform: Transform | None = None) -> Tensor:
    """[..., row, key] times the values, giving [..., row, dim]."""
    parts = _converted(v, weights.dtype, transform)
    first, *rest = (weights.flatten(2, 3)[..., keys] @ part for keys, part in parts)
    return torch.unflatten(sum(rest, first), 2, weights.shape[2:4])


def _converted(
    tensor: Tensor, dtype: torch.dtype, transform: Transform | None
) -> Iterator[tuple[slice, Tensor]]:
    if tensor.dtype == dtype and not transform:
        yield slice(None), tensor
        return
    batch, heads, keys, dim = tensor.shape
    step = max(256, _BLOCK_ELEMENTS[tensor.device.type] // (8 * batch * heads * dim))  # stays in the cache
    for start in range(0, max(keys, 1), step):
        part = tensor[:, :, start : start + step].to(dtype, copy=True)
        yield slice(start, start + step), transform(part) if transform else part
