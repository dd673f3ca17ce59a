"""Some rows of some heads, against all keys: the place where features do their arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fmha_harness.attention.parts import Arguments, Tensor


@dataclass(frozen=True, kw_only=True)
class Tile:
    """Its tensors broadcast to [sequence, KV head, head in its group, row, key]."""

    features: Sequence[Any]
    """Those in force, in their order."""
    arguments: Arguments
    """For the whole group of sequences."""
    rows: Tensor
    key: Tensor
    """0, 1, 2 and so on."""
    offset: int
    """The position of row 0."""
    sequences: slice
    kv_heads: slice
    group: int
    first: int = 0
    """The index, in its call, of the group's first sequence."""

    @property
    def row(self) -> Tensor:
        return self.rows[:, None]

    @property
    def position(self) -> Tensor:
        return self.row + self.offset

    @property
    def sequence(self) -> Tensor:
        return self._numbers(self.sequences).view(-1, 1, 1, 1, 1) + self.first

    @property
    def heads(self) -> slice:
        return slice(self.kv_heads.start * self.group, self.kv_heads.stop * self.group)

    @property
    def head(self) -> Tensor:
        return self._numbers(self.heads).view(1, -1, self.group, 1, 1)

    def moved(self, keys: int) -> Tile:
        return replace(self, offset=self.offset + keys)

    def top_left(self) -> Tile:
        return replace(self, offset=0)

    def __getitem__(self, name: str) -> Any:
        """An argument. Of a tensor, this tile's part, in float64 if it holds real numbers."""
        if name not in self.parts:
            axes = next((p.axes for f in self.features for p in f.parameters if p.name == name), "")
            self.parts[name] = self._cut(self.arguments[name], axes) if axes else self.arguments[name]
        return self.parts[name]

    @cached_property
    def parts(self) -> dict[str, Any]:
        return {}

    def steps(self, raw: Tensor) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Each feature that changes the scores, with the scores before and after it."""
        for feature in self.features:
            if (scores := feature.score(raw, self)) is not raw:
                yield feature, raw, scores
            raw = scores

    def scored(self, scores: Tensor) -> Tensor:
        for feature in self.features:
            scores = feature.score(scores, self)
        return scores

    def span(self) -> tuple[Tensor, Tensor]:
        """[row, 1]: the first and the last key that each row may see, before any mask that is no span."""
        first, last = self.row * 0, self.row * 0 + (len(self.key) - 1)
        for earliest, latest in (feature.span(self) for feature in self.features):
            first = first if earliest is None else first.maximum(earliest)
            last = last if latest is None else last.minimum(latest)
        return first, last

    def visible(self) -> Tensor:
        first, last = self.span()
        visible = (self.key >= first) & (self.key <= last)
        for feature in self.features:
            if (mask := feature.visible(self)) is not None:
                visible = visible & mask
        return visible

    def extra_logit(self) -> Tensor:
        total = self.rows.new_zeros(()).double() - math.inf
        for feature in self.features:
            if (logit := feature.extra_logit(self)) is not None:
                total = total.logaddexp(logit)
        return total

    def _numbers(self, span: slice) -> Tensor:
        return self.rows.new_ones(span.stop - span.start).cumsum(0) + (span.start - 1)

    def _cut(self, tensor: Tensor, axes: str) -> Tensor:
        part = tensor[self.sequences] if "b" in axes else tensor[None]
        if "h" in axes:
            part = part[:, self.heads].unflatten(1, (-1, self.group))
        else:
            part = part[:, self.kv_heads, None] if "g" in axes else part[:, None, None]
        if "q" in axes:
            part = part[:, :, :, self.rows]
        part = part[(..., *[None] * (5 - part.dim()))]
        return part.double() if part.is_floating_point() else part
