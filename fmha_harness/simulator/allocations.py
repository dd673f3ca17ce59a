"""The memory that a launch may use.

A load must stay within the allocation that its pointer came from, as on a GPU: kernels pass a slice for its
address and read beside it. A store must also stay within the tensor that was passed, so that one part of a
workspace can't run into the next. Both go by the first and the last element, and not by the gaps between.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from torch import Tensor, UntypedStorage

from fmha_harness.simulator.numbers import Array


class Span(NamedTuple):
    """Addresses, in bytes."""

    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor) -> Span:
        start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(start, start + (last + 1) * tensor.itemsize if tensor.numel() else start)


class Allocation:
    """As one launch sees it."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.shadow: Any = None
        """The record of accesses that finds races. Only memory that the launch may write has one."""
        self._views: dict[tuple[int, int], Array] = {}

    def first(self, size: int) -> int:
        """The address of its first element of this size, in such elements."""
        return -(-self.span.start // size)

    def elements(self, size: int) -> Array:
        return self.rows(size, 0)

    def rows(self, size: int, length: int) -> Array:
        """Row i has the `length` elements from the i-th on. With a length of 0, it is that element alone."""
        if (size, length) not in self._views:
            count = max(self.span.stop // size - self.first(size) - max(length - 1, 0), 0)
            shape = (count, length) if length else (count,)
            layout = {"shape": shape, "strides": (size,) * len(shape), "typestr": f"<i{size}", "version": 3}
            memory = SimpleNamespace(__array_interface__=layout | {"data": (self.first(size) * size, False)})
            self._views[size, length] = np.asarray(memory) if count else np.empty(shape, f"i{size}")
        return self._views[size, length]


class Argument(NamedTuple):
    """A tensor that a launch was given."""

    description: str
    span: Span
    allocation: Allocation


class KnownTensors:
    """What outlives a launch."""

    def __init__(self) -> None:
        self._given: WeakKeyDictionary[UntypedStorage, tuple[Span, dict[int, str]]] = WeakKeyDictionary()
        self.exposed: WeakSet[UntypedStorage] = WeakSet()
        """Python has asked for their addresses, so a kernel may reach them through a table of pointers."""

    def note_given(self, tensors: Mapping[str, Tensor]) -> None:
        """Each of these counts as an allocation of its own, even if it is a view of a larger one."""
        for tensor in tensors.values():
            self._given.pop(tensor.untyped_storage(), None)
        for name, tensor in tensors.items():
            span = Span.of(tensor)
            known, names = self._given.get(tensor.untyped_storage(), (span, {}))
            both = Span(min(known.start, span.start), max(known.stop, span.stop))
            self._given[tensor.untyped_storage()] = both, {span.start: name} | names

    def allocation_span(self, storage: UntypedStorage) -> Span:
        if storage in self._given:
            return self._given[storage][0]
        return Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def name_of(self, tensor: Tensor) -> str | None:
        _, names = self._given.get(tensor.untyped_storage(), (None, {}))
        return names.get(Span.of(tensor).start) or (next(iter(names.values())) if len(names) == 1 else None)
