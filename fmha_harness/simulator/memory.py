"""Loads, stores and atomics, each checked against its tensor and for races."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any, NoReturn

import numpy as np

from fmha_harness.simulator.allocations import Argument
from fmha_harness.simulator.arithmetic import Function, plain_function
from fmha_harness.simulator.errors import BadAccess
from fmha_harness.simulator.ir import Operation
from fmha_harness.simulator.launch import Launch, Programs
from fmha_harness.simulator.numbers import Array, decode, encode, held_as, rounding, size_of
from fmha_harness.simulator.races import Race, stamps_of
from fmha_harness.simulator.values import Sum, dense

_LEAST_FOR_ROWS = 256
_ATOMICS = {
    "add": "addi",
    "fadd": "addf",
    "and": "andi",
    "or": "ori",
    "xor": "xori",
    "max": "maxsi",
    "min": "minsi",
    "umax": "maxui",
    "umin": "minui",
}


class Access:
    """One operation of the kernel that accesses memory."""

    verb = "reads"

    def __init__(self, operation: Operation, site: int) -> None:
        self._operation, self._site = operation, site
        self._element, self._shape, _ = operation.operand_types[0]
        self._size = size_of(self._element)

    def _active(self, programs: Programs, mask: Array | None) -> Array | None:
        """The mask, or None if it leaves every lane on."""
        if mask is None or np.count_nonzero(mask) == mask.size:
            return None
        programs.launch.false_masks.add(self._operation)
        return mask

    def _targets(
        self, programs: Programs, pointer: Sum, mask: Array | None
    ) -> Iterator[tuple[Argument, Array, Array | None]]:
        """Each tensor that is accessed, with the indices into its allocation and the lanes that go there."""
        addresses, size = dense(pointer), self._size
        if pointer.lost is not None and (wrapped := _both(mask, pointer.lost != 0)).any():
            self._refuse(programs, pointer.origin, addresses, wrapped, pointer.lost)
        if pointer.origin:
            yield pointer.origin, self._indices(programs, pointer.origin, addresses, mask), mask
            return
        left = _both(mask, np.ones(addresses.shape, bool))
        for argument in programs.launch.reachable():
            start, stop = argument.span
            if self.verb != "reads" and not argument.allocation.shadow:  # the pointer can't have come from it
                continue
            if (lanes := left & (addresses * size >= start) & (addresses * size + size <= stop)).any():
                left = left & ~lanes
                yield argument, self._indices(programs, argument, addresses, lanes), lanes
        if left.any():
            self._refuse(programs, None, addresses, left)

    def _indices(self, programs: Programs, argument: Argument, addresses: Array, mask: Array | None) -> Array:
        """A lane that is off gets an index within bounds."""
        start, stop = argument.allocation.span
        if self.verb != "reads":
            start, stop = max(start, argument.span.start), min(stop, argument.span.stop)
        least = -(-start // self._size)
        offsets: Array = addresses - least if mask is None else np.where(mask, addresses - least, 0)
        count = max(stop // self._size - least, 0)
        if offsets.view(np.uint64).max() >= count:
            self._refuse(programs, argument, addresses, _both(mask, (offsets < 0) | (offsets >= count)))
        skipped = least - argument.allocation.first(self._size)
        return offsets + skipped if skipped else offsets

    def _lanes(self, programs: Programs, mask: Array | None, *arrays: Array) -> list[Array]:
        """Flat arrays with an entry for each lane that is on: its program's number, and then `arrays`."""
        numbers = programs.numbers.reshape(-1, *[1] * len(self._shape))
        if mask is None:
            return [array.ravel() for array in np.broadcast_arrays(numbers, *arrays)]
        mask, *spread = np.broadcast_arrays(mask, numbers, *arrays)
        mask = np.ascontiguousarray(mask)
        return [array[mask] for array in spread]

    def _offsets(self, argument: Argument, indices: Array) -> Array:
        return np.asarray(indices * self._size + (-argument.allocation.span.start % self._size))

    def _refuse(
        self,
        programs: Programs,
        argument: Argument | None,
        addresses: Array,
        bad: Array,
        lost: Array | None = None,
    ) -> NoReturn:
        numbers, found, missing = self._lanes(programs, bad, addresses, addresses if lost is None else lost)
        line, who = str(self._operation.place), f"{programs.launch.describe(int(numbers[0]))} {self.verb}"
        if argument is None:
            raise BadAccess(line, f"{who} an address that is in no tensor that it could mean")
        index = int(found[0]) - argument.span.start // self._size
        if lost is not None:
            raise BadAccess(
                line,
                f"{who} {argument.description} at the offset {index}, which wrapped in 32 bits from "
                f"{index + int(missing[0])}; convert the index to tl.int64 before it is multiplied",
            )
        count = (argument.span.stop - argument.span.start) // self._size
        side = "before the start" if index < 0 else "past the end"
        valid = f"its offsets are 0 to {count - 1}" if count else "it is empty"
        raise BadAccess(line, f"{who} {side} of {argument.description}, at the offset {index}; {valid}")

    def _report(
        self,
        race: Race,
        launch: Launch,
        argument: Argument,
        numbers: Array,
        at: Array,
        values: Array | None = None,
    ) -> NoReturn:
        """A store has the `values` that it and the other program write."""
        offset = (
            int(at[race.lane]) + argument.allocation.first(self._size) - argument.span.start // self._size
        )
        other = "another program" if race.program is None else launch.describe(race.program)
        ours, theirs = self.verb, f"{race.did} it"
        if values is not None and race.did == self.verb:
            ours, theirs = f"writes {values[0]:.8g} to", f"writes {values[1]:.8g} there"
        raise BadAccess(
            str(self._operation.place),
            f"a race: {launch.describe(int(numbers[race.lane]))} {ours} "
            f"{argument.description} at the offset {offset}, and {other} of the same launch {theirs}, "
            f"at {launch.sites[race.site].place}; no atomic orders the two",
        ) from None

    def _synchronize(
        self, launch: Launch, argument: Argument, numbers: Array, at: Array, **how: bool
    ) -> None:
        """Locks, flags and counters are integers."""
        if launch.ordering and self._element[0] == "i":
            addresses = (at + argument.allocation.first(self._size)) * self._size
            for program, address in zip(numbers.tolist(), addresses.tolist(), strict=True):
                launch.ordering.note(program, address, **how)


class Load(Access):
    def __init__(self, operation: Operation, site: int) -> None:
        super().__init__(operation, site)
        self._zeros = np.zeros((1,) * (1 + len(self._shape)), held_as(self._element))
        self._is_volatile = is_volatile(operation)
        self._may_copy_rows = operation.type.size >= _LEAST_FOR_ROWS and not self._is_volatile

    def __call__(
        self, programs: Programs, pointer: Sum, mask: Array | None = None, other: Any = None
    ) -> Array:
        """Without `other`, a lane that is off is undefined. GPUs mostly give 0 there, and so does this."""
        result: Array = self._zeros if other is None else other
        if (mask := self._active(programs, mask)) is not None and not mask.any():
            return result
        if self._may_copy_rows and len(pointer.terms) > 1:
            axis, columns = _contiguous_axis(pointer.terms)
            if axis and pointer.origin and not pointer.origin.allocation.shadow and pointer.lost is None:
                return self._rows(programs, pointer, axis, columns, mask, result)
        for argument, indices, lanes in self._targets(programs, pointer, mask):
            values = decode(argument.allocation.elements(self._size).take(indices), self._element)
            result = values if lanes is None else np.where(lanes, values, result)
            if argument.allocation.shadow:
                self._note(programs, argument, *self._lanes(programs, lanes, indices))
        return result

    def _rows(
        self, programs: Programs, pointer: Sum, axis: int, columns: Array, mask: Array | None, other: Array
    ) -> Array:
        """The usual case, in which the tile is made of runs of neighbouring elements along `axis`."""
        allocation, length = pointer.origin.allocation, columns.shape[axis]
        starts = reduce(np.add, (term for term in pointer.terms if term is not columns))
        starts = starts + (columns[(*[slice(None)] * axis, slice(1))] - allocation.first(self._size))
        if mask is not None:
            starts = np.where(mask if mask.shape[axis] == 1 else mask.any(axis, keepdims=True), starts, 0)
        rows = allocation.rows(self._size, length)
        if starts.view(np.uint64).max() < len(rows):
            bits = rows[starts.swapaxes(axis, -1)[..., 0]]
        else:  # a run leaves the tensor, which is right if those lanes are off
            indices = self._indices(programs, pointer.origin, dense(pointer), mask)
            bits = allocation.elements(self._size).take(indices.swapaxes(axis, -1))
        values = decode(bits, self._element).swapaxes(axis, -1)
        if mask is None:
            return values
        if values.shape != np.broadcast_shapes(values.shape, mask.shape, other.shape):
            return np.where(mask, values, other)
        np.copyto(values, other, where=~mask)
        return values

    def _note(self, programs: Programs, argument: Argument, numbers: Array, indices: Array) -> None:
        launch = programs.launch
        if self._is_volatile:  # it is how a program waits for a flag
            self._synchronize(
                launch, argument, numbers, indices, observes=True, acquires=True, releases=False
            )
            return
        try:
            stamps = stamps_of(numbers, self._site, launch.ordering)
            argument.allocation.shadow.read(self._offsets(argument, indices), self._size, stamps)
        except Race as race:
            self._report(race, launch, argument, numbers, indices)


class Store(Access):
    verb = "writes"

    def __call__(self, programs: Programs, pointer: Sum, values: Array, mask: Array | None = None) -> None:
        if (mask := self._active(programs, mask)) is not None and not mask.any():
            return
        launch = programs.launch
        for argument, indices, lanes in self._targets(programs, pointer, mask):
            numbers, at, bits = self._lanes(programs, lanes, indices, encode(values, self._element))
            memory = argument.allocation.elements(self._size)
            before = memory[at]
            memory[at] = bits
            changes, after = before != bits, memory[at]
            launch.changes += bool(changes.any())
            try:
                stamps, offsets = stamps_of(numbers, self._site, launch.ordering), self._offsets(argument, at)
                argument.allocation.shadow.write(offsets, self._size, stamps, changes, after != bits)
            except Race as race:
                values = decode(
                    np.stack([bits, np.where(after != bits, after, before)])[:, race.lane], self._element
                )
                self._report(race, launch, argument, numbers, at, values)
            if launch.has_volatile_loads and not self._shape:
                self._synchronize(
                    launch, argument, numbers, at, observes=False, acquires=False, releases=True
                )


class Atomic(Access):
    verb = "atomically updates"

    def __init__(self, operation: Operation, site: int, *, is_used: bool) -> None:
        super().__init__(operation, site)
        words = operation.text.replace(",", " ").split()
        self._kind = "cas" if operation.name == "tt.atomic_cas" else words.pop(0)
        self._is_used = is_used
        self._order = {
            "acquires": words[0] in ("acquire", "acq_rel"),
            "releases": words[0] in ("release", "acq_rel"),
        }

    def __call__(self, programs: Programs, pointer: Sum, *operands: Array) -> Array:
        mask = None
        if self._kind != "cas" and len(operands) == 2:
            mask, operands = self._active(programs, operands[1]), operands[:1]
        shape, launch = (len(programs.numbers), *self._shape), programs.launch
        result = np.zeros(shape, held_as(self._element))
        if mask is not None and not mask.any():
            return result
        for argument, indices, lanes in self._targets(programs, pointer, mask):
            numbers, at, *given = self._lanes(programs, lanes, np.broadcast_to(indices, shape), *operands)
            memory = argument.allocation.elements(self._size)
            before = memory[at]
            result[np.broadcast_to(True if lanes is None else lanes, shape)] = self._apply(memory, at, given)
            changes = memory[at] != before
            launch.changes += bool(changes.any())
            stamps = stamps_of(numbers, self._site, launch.ordering, is_atomic=True)
            self._synchronize(launch, argument, numbers, at, observes=self._is_used, **self._order)
            try:
                argument.allocation.shadow.write(
                    self._offsets(argument, at), self._size, stamps, changes, None
                )
            except Race as race:
                self._report(race, launch, argument, numbers, at)
        return result

    def _apply(self, memory: Array, at: Array, given: list[Array]) -> Array:
        """Lanes with one address take turns. Returns what each found there."""
        found = np.zeros(len(at), held_as(self._element))
        if self._kind == "fadd" and self._element == "f32" and not self._is_used:
            np.add.at(memory.view(np.float32), at, given[0])
            return found
        order, count = np.argsort(at, kind="stable"), np.arange(len(at))
        turns = count - np.maximum.accumulate(np.where(np.diff(at[order], prepend=-1) != 0, count, 0))
        by_turn = order[np.argsort(turns, kind="stable")]
        for lanes in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
            found[lanes] = old = decode(memory[at[lanes]], self._element)
            memory[at[lanes]] = encode(self._update(old, *(values[lanes] for values in given)), self._element)
        return found

    def _update(self, old: Array, *given: Array) -> Array:
        if self._kind == "cas":
            return np.where(encode(old, self._element) == encode(given[0], self._element), given[1], old)
        if self._kind == "exch":
            return given[0]
        combine: Function = plain_function(f"arith.{_ATOMICS[self._kind]}")
        return rounding(self._element)(combine(old, given[0]))


def is_volatile(operation: Operation) -> bool:
    return operation.name == "tt.load" and operation.attribute("isVolatile") == "true"


def _both(mask: Array | None, other: Array) -> Array:
    return other if mask is None else mask & other


def _contiguous_axis(terms: tuple[Array, ...]) -> tuple[int, Array]:
    """An axis along which the addresses go up by one, with the only term that varies along it; or else 0."""
    for term in sorted(terms, key=len):
        length = term.size // len(term)
        if length > 1 and length in term.shape[1:]:
            axis, flat = term.shape.index(length, 1), term.reshape(-1, length)
            is_alone = all(other is term or other.shape[axis] == 1 for other in terms)
            if (
                is_alone
                and flat[0, 1] - flat[0, 0] == 1
                and not np.count_nonzero(flat[:, 1:] - flat[:, :-1] != 1)
            ):
                return axis, term
    return 0, terms[0]
