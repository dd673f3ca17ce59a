"""The values of many programs at once.

A value is an array of [program, *tile]. Each of those axes may have length 1, if the value is the same all
along it, so a broadcast costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from operator import ge, le
from typing import Any

import numpy as np

from fmha_harness.simulator.numbers import Array


class Sum:
    """Pointers or integers, as terms that have not been added up.

    A tile's addresses are mostly a term for each row plus one for each column. Kept apart, they let a load
    check and copy whole rows. A pointer's terms count elements from address 0.
    """

    __slots__ = ("lost", "origin", "terms")

    def __init__(self, terms: tuple[Array, ...], origin: Any = None, lost: Array | None = None) -> None:
        self.terms = terms
        self.origin = origin
        """Of a pointer, the launch's argument that it was derived from, if that is known."""
        self.lost = lost
        """What would have to be added to it, if no integer had wrapped on the way."""

    def map(self, change: Callable[[Array], Array]) -> Sum:
        lost = None if self.lost is None else change(self.lost)
        return Sum(tuple(map(change, self.terms)), self.origin, lost)


Value = Array | Sum


def dense(value: Value) -> Array:
    return reduce(np.add, value.terms) if isinstance(value, Sum) else value


def mapped(value: Value, change: Callable[[Array], Array]) -> Value:
    """For a change that only moves elements."""
    return value.map(change) if isinstance(value, Sum) else change(value)


def terms_of(value: Value) -> tuple[Array, ...]:
    return value.terms if isinstance(value, Sum) else (value,)


def lost_by(value: Value) -> Array | None:
    return value.lost if isinstance(value, Sum) else None


def with_terms(terms: tuple[Array, ...], more: tuple[Array, ...]) -> tuple[Array, ...]:
    """Adds each new term to an old one, where that makes no larger tile."""
    for new in more:
        shape = new.shape[1:]
        for at, old in enumerate(terms):
            if all(map(ge, old.shape[1:], shape)) or all(map(le, old.shape[1:], shape)):
                terms = (*terms[:at], old + new, *terms[at + 1 :])
                break
        else:
            terms = (*terms, new)
    return terms


def whole(values: Array, shape: tuple[int, ...]) -> Array:
    """With every axis of the tile at its full length."""
    return values if values.shape[1:] == shape else np.broadcast_to(values, (len(values), *shape))


def of_programs(value: Value, chosen: Array) -> Value:
    return mapped(value, lambda part: part if len(part) == 1 else part[chosen])


def merged(parts: Sequence[tuple[Array, Value]], programs: int) -> Value:
    """One value for all programs, from the values of some of them each."""

    def merge(arrays: list[Array]) -> Array:
        shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
        result = np.empty((programs, *shape), arrays[0].dtype)
        for (chosen, _), array in zip(parts, arrays, strict=True):
            result[chosen] = array
        return result

    return combined([value for _, value in parts], merge)


def combined(values: Sequence[Value], combine: Callable[[list[Array]], Array]) -> Value:
    """For a function that takes each element from one of the values."""
    arrays = [dense(value) for value in values]
    sums = [value for value in values if isinstance(value, Sum)]
    if not sums:
        return combine(arrays)
    lost = None
    if any(value.lost is not None for value in sums):
        pairs = zip(map(lost_by, values), arrays, strict=True)
        lost = combine(
            [np.zeros((1,) * array.ndim, np.int64) if own is None else own for own, array in pairs]
        )
    origin = sums[0].origin if all(value.origin is sums[0].origin for value in sums) else None
    return Sum((combine(arrays),), origin, lost)
