"""The search for a smallest failing case. It knows nothing of kernels: it only asks whether a case fails."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from fmha_harness.cases.args import Case
from fmha_harness.errors import CaseError
from fmha_harness.shrink.dimensions import (
    COUNTS,
    LENGTHS,
    REACHES,
    WIDTHS,
    Changes,
    Dimension,
    fewer_sequences,
    simplifications,
)

DEFAULT_BUDGET = 100
_SCANNED = 8
"""Every length up to this is tried."""

Fails = Callable[[Case], bool | None]
"""Whether a case fails in the way that is sought. None if it was not launched, which costs nothing."""


@dataclass(frozen=True)
class Shrunk:
    case: Case
    launches: int
    finished: bool
    """False if the launches or the time ran out, so that a smaller case may be within reach."""


class _Spent(Exception):
    pass


def shrink(case: Case, fails: Fails, *, budget: int = DEFAULT_BUDGET, seconds: float = math.inf) -> Shrunk:
    """`case` is known to fail."""
    search = _Search(case, fails, budget, time.monotonic() + seconds)
    return search.outcome_of(search.run)


def halve(case: Case, fails: Fails, enough: Callable[[Case], bool], *, budget: int, seconds: float) -> Shrunk:
    """Halves one size at a time until the case is small `enough`. Small steps seldom meet another fault."""
    search = _Search(case, fails, budget, time.monotonic() + seconds)
    return search.outcome_of(partial(search.halve, enough))


class _Search:
    def __init__(self, case: Case, fails: Fails, budget: int, deadline: float) -> None:
        self.case, self.launches = case, 0
        self._fails, self._budget, self._deadline = fails, budget, deadline
        self._tried = {case}
        self._climbed: set[Dimension] = set()

    def outcome_of(self, steps: Callable[[], None]) -> Shrunk:
        try:
            steps()
        except _Spent:
            return Shrunk(self.case, self.launches, finished=False)
        return Shrunk(self.case, self.launches, finished=True)

    def halve(self, enough: Callable[[Case], bool]) -> None:
        for dimension in (*COUNTS, *LENGTHS, *WIDTHS):
            while not enough(self.case) and self._first(dimension, _half):
                pass

    def run(self) -> None:
        """What gains most comes first, so that a small budget is spent well."""
        self._coarse()
        while any(self._first(dimension, _odd_sizes) for dimension in LENGTHS):
            self._coarse()
        for dimension in WIDTHS:
            if not self._first(dimension, _ladder):
                self._first(dimension, lambda dimension, size: _odd_widths(size))
        for dimension in (*REACHES, *LENGTHS, *COUNTS):
            self._bisect(dimension)
        self._simplify(simplifications)

    def _coarse(self) -> None:
        before = None
        while before != self.case:
            before = self.case
            self._simplify(fewer_sequences)
            self._climb(LENGTHS[:1])  # while the features are still there to bring the fault out
            self._simplify(simplifications)
            self._climb((*COUNTS, *REACHES, *LENGTHS))

    def _simplify(self, offers: Callable[[Case], Iterator[Changes]]) -> None:
        refused: list[Changes] = []
        while changes := next((offer for offer in offers(self.case) if offer not in refused), None):
            if not self._take(changes):
                refused.append(changes)

    def _climb(self, dimensions: Iterable[Dimension]) -> None:
        """From the bottom, where launches are cheap, and where no failure can hide behind a pass."""
        for dimension in dimensions:
            # A ladder that was climbed before is worth climbing again only if one of its top rungs gives way.
            if dimension not in self._climbed or self._first(dimension, lambda *at: _ladder(*at)[-2:]):
                self._climbed.add(dimension)
                self._first(dimension, _ladder)

    def _first(self, dimension: Dimension, sizes: Callable[[Dimension, int], list[int]]) -> bool:
        size = dimension.read(self.case)
        return size is not None and any(self._resize(dimension, new) for new in sizes(dimension, size))

    def _bisect(self, dimension: Dimension) -> None:
        high = dimension.read(self.case)
        if dimension.aligned or high is None or high <= dimension.least:
            return
        if not self._resize(dimension, high - 1):
            return
        low, high = max(high // 2, dimension.least) - 1, high - 1
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._resize(dimension, middle) else (middle, high)

    def _resize(self, dimension: Dimension, size: int) -> bool:
        now = dimension.read(self.case)
        return now is not None and size < now and self._take(dimension.write(self.case, size))

    def _take(self, changes: Changes) -> bool:
        try:
            candidate = self.case._replace(**changes)
        except CaseError:
            return False
        if candidate in self._tried:
            return False
        if self.launches >= self._budget or time.monotonic() > self._deadline:
            raise _Spent
        self._tried.add(candidate)
        failed = self._fails(candidate)
        self.launches += failed is not None
        if failed:
            self.case = candidate
        return bool(failed)


def _ladder(dimension: Dimension, size: int) -> list[int]:
    rungs = {(1 << power) + (not dimension.aligned) for power in range(size.bit_length())}
    return sorted(rung for rung in rungs | {0, 1} if dimension.least <= rung < size)


def _half(dimension: Dimension, size: int) -> list[int]:
    """A length keeps its remainder by the usual tiles."""
    half = size // 2 + (size - size // 2) % 256 if size > 512 else (size + 1) // 2
    return [half] if half >= dimension.least and not (dimension.aligned and half % 8) else []


def _odd_sizes(dimension: Dimension, size: int) -> list[int]:
    """For faults that come only at some sizes: those that share a remainder or a factor with this one."""
    powers = [1 << power for power in range(2, size.bit_length())]
    sizes = {*range(1, _SCANNED + 1), *(size % power for power in powers)}
    sizes.update(size % power + power for power in powers if power >= 16)
    sizes.update(size % modulus for modulus in (48, 96, 192))
    sizes.update(size // factor for factor in (2, 3, 5, 7) if size % factor == 0)
    sizes.update(power for power in powers if size % power == 0)
    return sorted(new for new in sizes if dimension.least <= new <= size * 2 // 3)


def _odd_widths(size: int) -> list[int]:
    return sorted({new for power in (16, 32, 64, 128) if (new := size % power + power) < size})
