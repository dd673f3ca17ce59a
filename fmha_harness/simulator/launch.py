"""The state that the programs of one launch share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage

from fmha_harness.simulator.allocations import Allocation, Argument, KnownTensors, Span
from fmha_harness.simulator.ir import Block, Operation
from fmha_harness.simulator.numbers import Array
from fmha_harness.simulator.races import Ordering, Shadow

Grid = tuple[int, int, int]


class Launch:
    def __init__(self, grid: Grid, known: KnownTensors, sites: Sequence[Operation]) -> None:
        self.grid, self.sites = grid, sites
        self.ordering: Ordering | None = None
        """Only if the kernel uses the result of an atomic."""
        self.has_volatile_loads = False
        self.may_write_anywhere = False
        self.blocks_run: set[Block] = set()
        self.false_masks: set[Operation] = set()
        """The accesses whose mask has turned a lane off."""
        self.compared: tuple[set[Operation], set[Operation]] = (set(), set())
        """The comparisons of integers that have been false, and those that have been true."""
        self.changes = 0
        """Counts the stores and atomics that changed memory."""
        self.wait: Callable[[Operation], None] = lambda loop: None
        """Lets other programs run, from a loop that waits for them."""
        self._known = known
        self._allocations: dict[Span, Allocation] = {}
        self._arguments: list[Argument] = []

    def add_tensor(self, name: str, tensor: Tensor, *, may_be_written: bool) -> Argument:
        given_as = self._known.name_of(tensor)
        source = f"from {given_as}, " if given_as not in (None, name) else ""
        allocation = self._allocation(tensor.untyped_storage(), may_be_written=may_be_written)
        self._arguments.append(
            Argument(f"`{name}` ({source}shape {list(tensor.shape)})", Span.of(tensor), allocation)
        )
        return self._arguments[-1]

    def reachable(self) -> list[Argument]:
        """What a pointer that was made from an integer, or chosen from several, may point into."""
        others = [self._allocation(storage, may_be_written=False) for storage in self._known.exposed]
        return [*self._arguments, *(Argument("a tensor", other.span, other) for other in others)]

    def describe(self, program: int) -> str:
        rank = max((axis + 1 for axis, size in enumerate(self.grid) if size > 1), default=1)
        return f"program ({', '.join(str(self.ids(np.int64(program), axis)) for axis in range(rank))})"

    def ids(self, programs: Array | np.int64, axis: int) -> Array:
        stride = (1, self.grid[0], self.grid[0] * self.grid[1])[axis]
        return np.asarray(programs // stride % self.grid[axis], np.int32)

    def _allocation(self, storage: UntypedStorage, *, may_be_written: bool) -> Allocation:
        span = self._known.allocation_span(storage)
        allocation = self._allocations.setdefault(span, Allocation(span))
        if (may_be_written or self.may_write_anywhere) and not allocation.shadow:
            allocation.shadow = Shadow(span.stop - span.start, self.ordering)
        return allocation


class Programs(NamedTuple):
    """Those that run an operation together."""

    launch: Launch
    numbers: Array
