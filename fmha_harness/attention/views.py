"""What the oracle hands to a feature's methods."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fmha_harness.attention.cache_format import CacheFormat
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.format import Format
from fmha_harness.attention.lengths import Group
from fmha_harness.attention.parts import Arguments, Fields, Tensor


@dataclass(frozen=True, kw_only=True)
class ProblemView:
    """A case, spelt out for one kernel."""

    case: Fields
    claims: Claims
    features: tuple[Any, ...]
    """Those in force, in their order."""
    arguments: Arguments
    """Those that need no drawing."""
    groups: tuple[Group, ...]
    heads: int
    kv_heads: int
    d: int
    dv: int
    scale: float
    layout: str
    page_size: int
    format: Format
    """In which the probes' values are drawn."""
    cache_format: CacheFormat | None
    """Of K and V, if they are quantized."""


class Values(NamedTuple):
    """Q, K and V as [batch, heads, length, dim]. They are rounded to the input format afterwards."""

    q: Tensor
    k: Tensor
    v: Tensor
    nan_at: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    """Where the kernel is given NaN in place of the values, for each of Q, K and V."""
    correlated: bool = False
    """V follows the scores' errors, which then add up where random signs would cancel them."""


class DrawView(Protocol):
    """Seeded tensors for one group of sequences, in float32 unless they say otherwise."""

    @property
    def problem(self) -> ProblemView: ...
    @property
    def group(self) -> Group: ...
    @property
    def arguments(self) -> Arguments: ...
    @property
    def probe(self) -> Any: ...
    def narrowed(self, d: int) -> DrawView: ...
    def zeros(self, shape: tuple[int, ...]) -> Tensor: ...
    def indices(self, count: int) -> Tensor: ...
    def normal(self, shape: tuple[int, ...], deviation: float = 1.0) -> Tensor: ...
    def uniform(self, shape: tuple[int, ...], low: float, high: float) -> Tensor: ...
    def integers(self, shape: tuple[int, ...], count: int) -> Tensor: ...
    def rounded(self, values: Tensor) -> Tensor: ...
    def coin(self, shape: tuple[int, ...], odds: int) -> Tensor: ...


@dataclass
class ScoreError:
    """Half-widths of the errors in a block's scores."""

    own: Tensor
    common: Tensor
    """For each row, what all its scores share. Softmax ignores that."""
    reach: Tensor
    """For each row, the factor from a half-width to the largest error."""
    size: Tensor
    """For each row, the size of further terms that are rounded along with its scores."""
    tanh_roundoff: float

    def unshare(self) -> None:
        """Before a step that treats a row's scores differently."""
        self.own += self.common
        self.common = self.common * 0


class Cache(NamedTuple):
    """K and V as [pages, size, heads, dim]."""

    pages: int
    size: int
    slots: Tensor
    """For each key of each sequence in turn, `page * size + slot`."""
    capacity: int
    """The most keys that it could hold for a sequence."""
    layout: str = "bshd"
    skipped: int = 0
    """Pages ahead of these, which are never touched."""
    heads_first: bool | None = None
    """Whether a page lies in memory as [heads, size, dim]. None leaves the strides to the probe."""
    fused_axis: int | None = None
    """Where a tensor that holds both K and V has its axis of 2."""


class CallView(Protocol):
    """One call of the kernel. Each tensor lies in a guarded buffer."""

    arguments: dict[str, Any]
    lengths: list[tuple[int, int]]
    """The queries and keys of each sequence, dummies included."""
    real_sequences: int
    q_layout: str
    random: random.Random
    capacity: int
    batches: Sequence[Any]
    far: int
    """An offset, in elements, that the last live ones are to lie beyond. It is 0 for most probes."""

    @property
    def problem(self) -> ProblemView: ...
    def indices(self, count: int) -> Tensor: ...
    def give(self, name: str, values: Tensor) -> None: ...
    def give_integers(self, name: str, values: Sequence[int] | Tensor) -> None: ...
    def give_rows(self, name: str, by_batch: Sequence[Tensor]) -> None: ...
    def give_view(self, name: str, view: Tensor) -> None: ...
    def new_slots(self) -> Tensor: ...


class TrialView(Protocol):
    """The calls that give one probe's inputs to the kernel."""

    @property
    def problem(self) -> ProblemView: ...
    @property
    def calls(self) -> Sequence[CallView]: ...
    def empty_rows(self) -> list[Tensor]: ...
    def bits_changed_alone(self, sequence: int) -> int: ...
    def replay(self, groups: Sequence[Group], *, is_captured_on_those: bool = False) -> None: ...
    def append_any_values(self) -> None: ...
