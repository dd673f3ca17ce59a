"""Runs a kernel's grid: in parts that fit the CPU's cache, or a program at a time if they wait for each
other."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from fmha_harness.simulator.allocations import KnownTensors
from fmha_harness.simulator.errors import BadAccess, DeviceAssert, NotSimulated
from fmha_harness.simulator.executor import Executor
from fmha_harness.simulator.flow import ATOMICS, is_spin_loop, used_values, written_parameters
from fmha_harness.simulator.ir import Module, Operation
from fmha_harness.simulator.launch import Grid, Launch, Programs
from fmha_harness.simulator.memory import is_volatile
from fmha_harness.simulator.numbers import held_as, rounding, size_of
from fmha_harness.simulator.races import Ordering
from fmha_harness.simulator.values import Sum, Value

_ELEMENTS_AT_ONCE = 1 << 17
"""In the largest tile of all the programs that run together."""
_IDLE_ROUNDS, _IDLE_TURNS = 4, 2000
"""A deadlock is this many rounds of all waiting programs, and this many more turns, with no change to
memory."""
_LARGEST_OFFSET = (1 << 31) - 1


class GridRunner:
    def __init__(self, module: Module, *, has_tf32: bool) -> None:
        operations = list(module.walk())
        used = used_values(operations)
        self._module, self._written = module, written_parameters(module)
        self._executor = cache(lambda wraps: Executor(module, has_tf32=has_tf32, follows_wraps=wraps))
        self._has_volatile_loads = any(map(is_volatile, operations))
        self._synchronizes = any(op.name in ATOMICS and op.results[0] in used for op in operations)
        self._waits = any(is_spin_loop(operation, module) for operation in operations)
        largest = max((type.size for op in operations for type in op.result_types), default=1)
        self._together = max(_ELEMENTS_AT_ONCE // max(largest, 16), 1)

    def run(
        self,
        grid: Grid,
        arguments: Sequence[tuple[str, Any]],
        known: KnownTensors,
        resident: int,
        finished: Callable[[Launch], None],
    ) -> None:
        """`arguments` has a name and a value for each of the TTIR function's parameters. The GPU holds up to
        `resident` programs at once."""
        # Only in a tensor this large can an offset wrap and be meant, so only then is that worth following.
        tensors = [value for _, value in arguments if isinstance(value, Tensor)]
        executor = self._executor(
            any(t.untyped_storage().nbytes() // t.itemsize > _LARGEST_OFFSET for t in tensors)
        )
        launch, count = Launch(grid, known, executor.sites), math.prod(grid)
        launch.has_volatile_loads, launch.may_write_anywhere = self._has_volatile_loads, self._written is None
        launch.ordering = Ordering(count) if self._synchronizes or self._has_volatile_loads else None
        values = [self._value(launch, at, *argument) for at, argument in enumerate(arguments)]

        def run_programs(first: int, many: int) -> None:
            executor.run(Programs(launch, np.arange(first, min(first + many, count))), values)

        try:
            if self._waits:
                _Turns(launch, lambda program: run_programs(program, 1)).run(count, resident)
            else:
                for first in range(0, count, self._together):
                    run_programs(first, self._together)
        except (DeviceAssert, MemoryError):
            raise
        except Exception as error:
            raise NotSimulated(f"the simulator itself failed, with {error!r}") from error
        finally:
            finished(launch)

    def _value(self, launch: Launch, position: int, name: str, given: Any) -> Value:
        type = self._module.parameters[position]
        if type.is_pointer and isinstance(given, Tensor):
            argument = launch.add_tensor(name, given, may_be_written=position in (self._written or ()))
            return Sum((np.array([argument.span.start // size_of(type.element)]),), argument)
        if type.is_pointer:
            return Sum((np.array([(given or 0) // size_of(type.element)]),))
        if type.is_integer:
            return np.array([int(given) % (1 << 64)], np.uint64).astype(held_as(type.element))
        with np.errstate(over="ignore"):
            return rounding(type.element)(np.array([given], np.float64))


class _Stopped(BaseException):
    """Ends a program that is waiting, since another has failed."""


class _Turns:
    """Gives each program a thread, of which only one runs at a time. A program that waits goes to the
    back."""

    def __init__(self, launch: Launch, run_program: Callable[[int], None]) -> None:
        self._launch, self._run_program = launch, run_program
        self._waiting: deque[tuple[threading.Semaphore, Operation]] = deque()
        self._returned = threading.Semaphore(0)
        self._error: BaseException | None = None
        launch.wait = self._wait

    def run(self, count: int, resident: int) -> None:
        started, idle = 0, 0
        while self._waiting or (started < count and not self._error):
            before = (self._launch.changes, len(self._waiting))
            if started < count and len(self._waiting) < resident and not self._error:
                threading.Thread(target=self._work, args=(started,), daemon=True).start()
                started, idle = started + 1, 0
            else:
                self._waiting.popleft()[0].release()
            self._returned.acquire()
            idle = idle + 1 if before == (self._launch.changes, len(self._waiting)) else 0
            if self._waiting and idle > _IDLE_ROUNDS * len(self._waiting) + _IDLE_TURNS and not self._error:
                who = (
                    f"the {resident} programs that the GPU holds at once"
                    if started < count
                    else "all programs that are left"
                )
                self._error = BadAccess(
                    str(self._waiting[0][1].place), f"a deadlock: {who} wait for a value that none will write"
                )
        if self._error:
            raise self._error

    def _work(self, program: int) -> None:
        try:
            self._run_program(program)
        except BaseException as error:
            self._error = self._error or error
        self._returned.release()

    def _wait(self, loop: Operation) -> None:
        turn = threading.Semaphore(0)
        self._waiting.append((turn, loop))
        self._returned.release()
        turn.acquire()
        if self._error:
            raise _Stopped
