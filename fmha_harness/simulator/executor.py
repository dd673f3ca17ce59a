"""Turns TTIR into Python functions that run it for many programs at once.

Programs stay together as long as they agree. At a branch on which they differ, each side runs with its own
programs, and a loop goes on with those that have not finished.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from fmha_harness.simulator import addresses, arithmetic, tiles
from fmha_harness.simulator.arithmetic import Function
from fmha_harness.simulator.errors import DeviceAssert, NotSimulated
from fmha_harness.simulator.flow import is_spin_loop, used_values
from fmha_harness.simulator.ir import Block, Module, Operation, symbol_of
from fmha_harness.simulator.launch import Programs
from fmha_harness.simulator.memory import Atomic, Load, Store
from fmha_harness.simulator.numbers import Array, is_known
from fmha_harness.simulator.values import Value, dense, merged, of_programs

Scope = dict[int, Any]
"""The values by their numbers, and under `_PROGRAMS` whose they are."""
Step = Callable[[Scope], None]
Body = Callable[[Scope, Sequence[Value]], list[Value]]
"""Runs a block with these arguments, and returns what it yields."""

_PROGRAMS = -1
_ENDINGS = (
    "scf.yield",
    "scf.condition",
    "tt.return",
    "tt.reduce.return",
    "tt.scan.return",
    "cf.br",
    "cf.cond_br",
)
_WITHOUT_EFFECT = (
    "gpu.barrier",
    "ttg.barrier",
    "ttg.local_barrier",
    "llvm.intr.assume",
    "tt.print",
    "tt.grid_dependency_",
)
_NAMES = {"tt.elementwise_inline_asm": "inline assembly", "tt.dot_scaled": "tl.dot_scaled"}
_LEAST_FREED = 512
"""A larger tile is dropped after its last use, so that the next one gets memory that is still in the
cache."""


class Executor:
    def __init__(self, module: Module, *, has_tf32: bool, follows_wraps: bool) -> None:
        self._module, self._has_tf32, self._follows_wraps = module, has_tf32, follows_wraps
        self._used = used_values(module.walk())
        self._function = cache(lambda symbol: self._region(module.functions[symbol].regions[0]))
        self.sites: list[Operation] = []
        """The accesses, by the numbers in their stamps."""
        self._entry = self._function(symbol_of(module.entry))

    def run(self, programs: Programs, arguments: Sequence[Value]) -> None:
        with np.errstate(all="ignore"):
            self._entry({_PROGRAMS: programs}, arguments)

    def _region(self, blocks: list[Block]) -> Body:
        bodies: dict[str, Body] = {}
        for block in blocks:
            elsewhere = (op for other in blocks if other is not block for op in other.operations)
            bodies[block.label] = self._block(
                block, bodies, used_values(o for op in elsewhere for o in op.walk())
            )
        return bodies[blocks[0].label]

    def _block(self, block: Block, bodies: dict[str, Body], kept: set[int]) -> Body:
        operations = [operation for operation in block.operations if not _is_without_effect(operation)]
        ending = operations.pop() if operations and operations[-1].name in _ENDINGS else None
        finish = _ending(ending, bodies)
        large = {
            v
            for op in operations
            for v, t in zip(op.results, op.result_types, strict=True)
            if t.size >= _LEAST_FREED
        }
        alive = large - kept - set(ending.operands if ending else ())
        steps = []
        for operation in reversed(operations):
            dead = alive & used_values(operation.walk())
            alive -= dead
            steps.append((self._step(operation), dead))
        steps.reverse()

        def run(scope: Scope, arguments: Sequence[Value]) -> list[Value]:
            scope[_PROGRAMS].launch.blocks_run.add(block)
            scope.update(zip(block.arguments, arguments, strict=True))
            for step, dead in steps:
                step(scope)
                for value in dead:
                    del scope[value]
            return finish(scope)

        return run

    def _step(self, operation: Operation) -> Step:
        """What can't be simulated is refused only if a program comes to it."""
        try:
            for type in (*operation.operand_types, *operation.result_types):
                if not is_known(type.element):
                    raise NotSimulated(f"the type {type.element}")
            return self._build(operation)
        except NotSimulated as error:
            message = f"{operation.place}: the simulator lacks {error}"

        def refuse(scope: Scope) -> None:
            raise NotSimulated(message)

        return refuse

    def _build(self, operation: Operation) -> Step:
        name = operation.name
        if control := {"scf.for": self._for, "scf.while": self._while, "scf.if": self._if}.get(name):
            return _assigning(operation, control(operation))
        if name in ("tt.reduce", "tt.scan"):
            return _assigning(operation, self._reduction(operation))
        if name == "tt.call":
            body, operands = self._function(symbol_of(operation)), operation.operands
            return _assigning(
                operation, lambda scope: body({_PROGRAMS: scope[_PROGRAMS]}, _get(scope, operands))
            )
        if name == "tt.dot":
            return _calling(operation, tiles.dot(operation, has_tf32=self._has_tf32))
        if function := addresses.build(operation, follows_wraps=self._follows_wraps):
            return _calling(operation, function)
        if name in ("tt.reshape", "tt.split") and operation.type.is_integer and not self._follows_wraps:
            # Only a tile of two or more axes may stay a `Sum`.
            return _calling(operation, self._on_arrays(operation, tiles.BUILDERS[name](operation)))
        if name in tiles.BUILDERS:
            return _calling(operation, tiles.BUILDERS[name](operation))
        if name == "arith.cmpi":
            return _noting_results(
                operation, self._on_arrays(operation, arithmetic.BUILDERS[name](operation))
            )
        if name in arithmetic.BUILDERS:
            return _calling(operation, self._on_arrays(operation, arithmetic.BUILDERS[name](operation)))
        return _calling(operation, self._of_programs(operation), _PROGRAMS)

    def _on_arrays(self, operation: Operation, function: Function, skipped: int = 0) -> Function:
        """For a function that takes no `Sum`, except as its first few arguments."""
        may_be_sums = (
            type.is_integer and type.element != "i1" and (self._follows_wraps or len(type.shape) > 1)
            for type in operation.operand_types
        )
        if not any(may_be_sums):
            return function
        return lambda *values: function(*values[:skipped], *map(dense, values[skipped:]))

    def _of_programs(self, operation: Operation) -> Function:
        """The operations whose functions are also told which programs run them."""
        name, site = operation.name, len(self.sites)
        if name in ("tt.get_program_id", "tt.get_num_programs"):
            axis = "xyz".index(operation.text.split()[0])
            if name == "tt.get_num_programs":
                return lambda programs: np.array([programs.launch.grid[axis]], np.int32)
            return lambda programs: _same_or_each(programs.launch.ids(programs.numbers, axis))
        if name == "tt.assert":
            return lambda programs, holds: _require(operation, programs, holds)
        access: Function
        if name in ("tt.load", "tt.store"):
            access = (Load if name == "tt.load" else Store)(operation, site)
        elif name in ("tt.atomic_rmw", "tt.atomic_cas"):
            access = Atomic(operation, site, is_used=operation.results[0] in self._used)
        else:
            raise NotSimulated(_NAMES.get(name, f"the operation {name}"))
        self.sites.append(operation)
        return self._on_arrays(operation, access, skipped=2)

    def _reduction(self, operation: Operation) -> Callable[[Scope], Sequence[Value]]:
        if any(inner.regions or inner.name.startswith("cf.") for inner in [*operation.walk()][:-1]):
            raise NotSimulated("branches in the function of a reduction or a scan")
        compute, body = tiles.reduction(operation), self._region(operation.regions[0])
        return lambda scope: compute(
            lambda operands: [*map(dense, body(scope, operands))],
            [*map(dense, _get(scope, operation.operands))],
        )

    def _if(self, operation: Operation) -> Callable[[Scope], Sequence[Value]]:
        bodies, needed = [self._region(region) for region in operation.regions], used_values(operation.walk())
        sides: list[Any] = [lambda scope, body=body: body(scope, ()) for body in bodies]
        sides.append(lambda scope: [])  # an `if` may have no `else`
        return lambda scope: _branch(scope, scope[operation.operands[0]], sides[:2], needed)

    def _for(self, operation: Operation) -> Callable[[Scope], Sequence[Value]]:
        body, needed = self._region(operation.regions[0]), used_values(operation.walk())

        def run(scope: Scope) -> Sequence[Value]:
            index, stop, step = map(dense, _get(scope, operation.operands[:3]))
            carried = _get(scope, operation.operands[3:])
            # With a step of 0 or less, a GPU's loop would go on until the index wraps.
            trips = np.where(step > 0, -((index.astype(np.int64) - stop) // step), 0).clip(0)
            loop, done = _Loop(scope, needed), 0
            for end in np.unique(trips).tolist():
                for _ in range(end - done):
                    carried = body(loop.scope, [index, *carried])
                    index = index + step
                done, goes_on = end, trips > end
                if goes_on.any():
                    carried = loop.go_on_with(goes_on, carried)
                    trips, index, step = (dense(of_programs(part, goes_on)) for part in (trips, index, step))
            return loop.results(carried)

        return run

    def _while(self, operation: Operation) -> Callable[[Scope], Sequence[Value]]:
        test, body = map(self._region, operation.regions)
        needed, waits = used_values(operation.walk()), is_spin_loop(operation, self._module)

        def run(scope: Scope) -> Sequence[Value]:
            loop, carried = _Loop(scope, needed), _get(scope, operation.operands)
            while True:
                condition, *carried = test(loop.scope, carried)
                if not (goes_on := dense(condition)).any():
                    return loop.results(carried)
                if not goes_on.all():
                    carried = loop.go_on_with(goes_on, carried)
                if waits:
                    scope[_PROGRAMS].launch.wait(operation)
                carried = body(loop.scope, carried)

        return run


class _Loop:
    """Keeps the results of the programs that have left a loop."""

    def __init__(self, scope: Scope, needed: set[int]) -> None:
        self.scope, self._needed = scope, needed
        self._count = len(scope[_PROGRAMS].numbers)
        self._running = np.arange(self._count)
        self._finished: list[tuple[Array, list[Value]]] = []

    def go_on_with(self, goes_on: Array, carried: list[Value]) -> list[Value]:
        self._finished.append((self._running[~goes_on], [of_programs(value, ~goes_on) for value in carried]))
        self._running, self.scope = self._running[goes_on], _narrowed(self.scope, goes_on, self._needed)
        return [of_programs(value, goes_on) for value in carried]

    def results(self, carried: list[Value]) -> list[Value]:
        return (
            _merged([*self._finished, (self._running, carried)], self._count) if self._finished else carried
        )


def _is_without_effect(operation: Operation) -> bool:
    """Each launch ends before the next begins, so waiting for the last one is free too."""
    return operation.name.startswith(_WITHOUT_EFFECT) or operation.text.startswith(' "griddepcontrol.')


def _get(scope: Scope, values: Iterable[int]) -> list[Value]:
    return [scope[value] for value in values]


def _calling(operation: Operation, function: Function, *first: int) -> Step:
    operands = [*first, *operation.operands]
    if len(operation.results) != 1:
        return _assigning(operation, lambda scope: function(*_get(scope, operands)) or ())
    [result] = operation.results

    # Most of the time of a small launch goes to these calls, so the usual counts are spelt out.
    def unary(scope: Scope) -> None:
        scope[result] = function(scope[operands[0]])

    def binary(scope: Scope) -> None:
        scope[result] = function(scope[operands[0]], scope[operands[1]])

    def other(scope: Scope) -> None:
        scope[result] = function(*map(scope.__getitem__, operands))

    return {1: unary, 2: binary}.get(len(operands), other)


def _noting_results(operation: Operation, compare: Function) -> Step:
    [result], (left, right) = operation.results, operation.operands

    def step(scope: Scope) -> None:
        scope[result] = holds = compare(scope[left], scope[right])
        false, true = scope[_PROGRAMS].launch.compared
        if operation not in false and not holds.all():
            false.add(operation)
        if operation not in true and holds.any():
            true.add(operation)

    return step


def _assigning(operation: Operation, compute: Callable[[Scope], Sequence[Value]]) -> Step:
    return lambda scope: scope.update(zip(operation.results, compute(scope), strict=True))


def _ending(operation: Operation | None, bodies: dict[str, Body]) -> Callable[[Scope], list[Value]]:
    """Programs that part at a branch between blocks meet again only when the function returns."""
    if operation is None or not operation.targets:
        return lambda scope: _get(scope, operation.operands if operation else ())

    def jump(label: str, arguments: list[int]) -> Callable[[Scope], list[Value]]:
        return lambda scope: bodies[label](scope, _get(scope, arguments))

    jumps = [jump(*target) for target in operation.targets]
    return (
        jumps[0]
        if len(jumps) == 1
        else lambda scope: _branch(scope, scope[operation.operands[0]], jumps, None)
    )


def _branch(
    scope: Scope, condition: Array, sides: Sequence[Callable[[Scope], list[Value]]], needed: set[int] | None
) -> list[Value]:
    if (taken := np.count_nonzero(condition)) in (0, len(condition)):
        return sides[0 if taken else 1](scope)
    pairs = zip((condition, ~condition), sides, strict=True)
    return _merged(
        [(chosen, side(_narrowed(scope, chosen, needed))) for chosen, side in pairs], len(condition)
    )


def _narrowed(scope: Scope, chosen: Array, needed: set[int] | None) -> Scope:
    """The scope of some of its programs."""
    launch, numbers = scope[_PROGRAMS]
    kept = (scope.keys() if needed is None else scope.keys() & needed) - {_PROGRAMS}
    values: Scope = {value: of_programs(scope[value], chosen) for value in kept}
    return values | {_PROGRAMS: Programs(launch, numbers[chosen])}


def _merged(parts: list[tuple[Array, list[Value]]], programs: int) -> list[Value]:
    return [
        merged([(chosen, values[at]) for chosen, values in parts], programs) for at in range(len(parts[0][1]))
    ]


def _same_or_each(values: Array) -> Array:
    return values[:1] if values.min() == values.max() else values


def _require(operation: Operation, programs: Programs, holds: Array) -> None:
    if not holds.all():
        program = programs.launch.describe(
            int(programs.numbers[holds.reshape(len(holds), -1).all(1).argmin()])
        )
        message = operation.text.partition('"')[2].rpartition('" :')[0]
        raise DeviceAssert(
            f"CUDA error: device-side assert triggered at {operation.place}, in {program}: {message}"
        )
