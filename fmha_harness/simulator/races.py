"""Finds races between the programs of one launch.

Each element that the launch may write has a stamp of its last write, and one of its last read. Two accesses
by different programs race if one changes the element, unless both are atomic or atomics order them. So the
verdict does not depend on the order in which the simulator runs the programs.
"""

from __future__ import annotations

import mmap
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from fmha_harness.simulator.numbers import Array

_PROGRAM, _EPOCH, _SITE = 32, 14, 1
"""Where each field of a stamp begins. Its lowest bit says that the access was atomic."""
_SITES, _EPOCHS = 1 << _EPOCH - _SITE, 1 << _PROGRAM - _EPOCH
_SEVERAL = (1 << 31) - 1
"""In place of a program: several have read the element, have written one value, or have used atomics."""
_NO_RESERVE = 0x4000
"""Linux's MAP_NORESERVE."""
_LARGE = 1 << 20


class Race(Exception):
    def __init__(self, lane: int, other: int, did: str) -> None:
        self.lane, self.did = lane, did
        self.site = (other >> _SITE) % _SITES
        self.program = None if other >> _PROGRAM == _SEVERAL else (other >> _PROGRAM) - 1


class _Release(NamedTuple):
    program: int
    epoch: int
    acquired: int
    """How many acquires that program had made."""


class Ordering:
    """Which accesses atomics have put before which. A program's epoch counts its releases."""

    def __init__(self, programs: int) -> None:
        self.epochs = np.zeros(programs, np.int64)
        self._releases: defaultdict[int, list[_Release]] = defaultdict(list)
        self._acquires: dict[int, list[tuple[int, int]]] = {}
        """For each program that has used the result of an atomic: addresses, with their releases so far."""

    def note(self, program: int, address: int, *, observes: bool, acquires: bool, releases: bool) -> None:
        """An atomic whose result is not used orders nothing for its program, since nothing waits for it."""
        if observes:
            own = self._acquires.setdefault(program, [])
            if acquires and own[-1:] != [seen := (address, len(self._releases[address]))]:
                own.append(seen)
        if releases:
            epoch = int(self.epochs[program])
            self._releases[address].append(_Release(program, epoch, len(self._acquires.get(program, ()))))
            self.epochs[program] = min(epoch + 1, _EPOCHS - 1)

    def is_before(self, earlier: Array, programs: Array) -> Array:
        """For each stamp, whether its access comes before what that program does now."""
        ordered = np.zeros(len(earlier), bool)
        for program in self._acquires.keys() & np.unique(programs).tolist():
            known, own = self._known_to(program), programs == program
            stamps, places = np.unique(earlier[own] >> _EPOCH, return_inverse=True)
            pairs = (divmod(stamp, _EPOCHS) for stamp in stamps.tolist())
            answers = [other == _SEVERAL or known.get(other - 1, -1) >= epoch for other, epoch in pairs]
            ordered[own] = np.array(answers)[places]
        return ordered

    def _known_to(self, program: int) -> dict[int, int]:
        """The last epoch of each other program that comes before this one's present."""
        known: dict[int, int] = {}
        followed: defaultdict[int, int] = defaultdict(int)
        taken: defaultdict[int, int] = defaultdict(int)
        waiting = list(self._acquires[program])
        while waiting:
            address, count = waiting.pop()
            for release in self._releases[address][followed[address] : count]:
                known[release.program] = max(known.get(release.program, -1), release.epoch)
                waiting += self._acquires.get(release.program, [])[taken[release.program] : release.acquired]
                taken[release.program] = max(taken[release.program], release.acquired)
            followed[address] = max(followed[address], count)
        return known


def stamps_of(programs: Array, site: int, ordering: Ordering | None, *, is_atomic: bool = False) -> Array:
    stamps: Array = (programs + 1) << _PROGRAM | (site % _SITES << _SITE | is_atomic)
    return stamps if ordering is None else stamps | ordering.epochs[programs] << _EPOCH


class Shadow:
    """The stamps of one allocation. Its methods take flat arrays, with an entry for each lane."""

    def __init__(self, size: int, ordering: Ordering | None) -> None:
        self._size, self._ordering = size, ordering
        self._unit = 0
        """The bytes that share a stamp."""
        self._writes: Array = np.empty(0, np.int64)
        self._reads: Array | None = None
        self._sharers: set[int] = set()
        """The programs, counted from 1, that have written a value which another wrote too."""

    def read(self, offsets: Array, size: int, stamps: Array) -> None:
        """`offsets` are in bytes."""
        for at in self._places(offsets, size):
            written = self._writes[at]
            # Programs that all wrote one value may read it, as when each head appends the same key.
            agreed = (written >> _PROGRAM == _SEVERAL) & (written & 1 == 0)
            if agreed.any():
                agreed &= np.isin(stamps >> _PROGRAM, list(self._sharers))
            self._require_order(written, stamps, ~agreed, "writes")
            if self._reads is None:
                self._reads = _zeros(len(self._writes))
            self._stamp(self._reads, at, stamps, self._unordered(self._reads[at], stamps))

    def write(
        self, offsets: Array, size: int, stamps: Array, changes: Array, overwritten: Array | None
    ) -> None:
        """`overwritten` marks the lanes whose value another lane of this store replaced. An atomic has
        None."""
        for at in self._places(offsets, size):
            written = self._writes[at]
            if overwritten is None:  # atomics never race with each other
                self._require_order(np.where(written & 1, 0, written), stamps, np.True_, "writes")
                unordered: Array | None = (written & 1 == 1) & ((written ^ stamps) >> _PROGRAM != 0)
            elif (unordered := self._unordered(written, stamps)) is not None:
                _require_none(written, unordered & changes, "writes")
            if self._reads is not None:
                self._require_order(self._reads[at], stamps, changes, "reads")
                self._reads[at[changes]] = 0
            if overwritten is not None and overwritten.any():
                self._writes[at] = stamps
                self._require_order(self._writes[at], stamps, overwritten, "writes")
            if self._stamp(self._writes, at, stamps, unordered) and overwritten is not None:
                shared = self._writes[at] >> _PROGRAM == _SEVERAL
                self._sharers.update(np.unique(np.stack([stamps, written])[:, shared] >> _PROGRAM).tolist())

    def _stamp(self, table: Array, at: Array, stamps: Array, is_shared: Array | None) -> bool:
        """Returns whether several programs now share some element."""
        table[at] = stamps
        shared = table[at] != stamps
        if is_shared is not None:
            shared |= is_shared
        if is_any := bool(shared.any()):
            table[at[shared]] = stamps[shared] | _SEVERAL << _PROGRAM
        return is_any

    def _unordered(self, earlier: Array, stamps: Array) -> Array | None:
        if not earlier.any():
            return None
        others: Array = (earlier != 0) & ((earlier ^ stamps) >> _PROGRAM != 0)
        if self._ordering and others.any():
            others[others] = ~self._ordering.is_before(earlier[others], (stamps[others] >> _PROGRAM) - 1)
        return others

    def _require_order(self, earlier: Array, stamps: Array, matters: Array | np.bool_, did: str) -> None:
        if (unordered := self._unordered(earlier, stamps)) is not None:
            _require_none(earlier, unordered & matters, did)

    def _places(self, offsets: Array, size: int) -> list[Array]:
        if not self._unit:
            self._unit, self._writes = size, _zeros(self._size // size + 1)
        elif size < self._unit:
            self._writes = self._writes.repeat(self._unit // size)
            self._reads = None if self._reads is None else self._reads.repeat(self._unit // size)
            self._unit = size
        first = offsets >> self._unit.bit_length() - 1
        return [first, *(first + part for part in range(1, size // self._unit))]


def _require_none(earlier: Array, racing: Array, did: str) -> None:
    if racing.any():
        lane = int(racing.argmax())
        raise Race(lane, int(earlier[lane]), did)


def _zeros(count: int) -> Array:
    """A large table takes memory only where it is touched, and in small pages, which NumPy would not use.

    A shared mapping does not count against a limit on the process's data.
    """
    if count < _LARGE:
        return np.zeros(count, np.int64)
    return np.frombuffer(mmap.mmap(-1, 8 * count, mmap.MAP_SHARED | _NO_RESERVE), np.int64)
