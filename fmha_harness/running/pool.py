"""Runs cases on several copies of one kernel, each with its own warm worker."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar, cast

from fmha_harness.cases.args import Case
from fmha_harness.filters.rule import RuleLike
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner

AnyCase = TypeVar("AnyCase", bound=Case)

_POLL_SECONDS = 0.1
"""A Ctrl-C that reaches another thread does not wake the main one from an endless wait."""


class _Job(NamedTuple):
    runner: Runner
    case: Case | None
    """None while the kernel starts."""


class Pool:
    """Threads suffice: each only waits for the process that does its work."""

    def __init__(self, first: Runner, size: int) -> None:
        """Starts the other kernels at once. The caller starts the first, and may use it between rounds."""
        self._others = [first.sibling(number) for number in range(1, size)]
        self._threads = ThreadPoolExecutor(size)
        self._idle = [first]
        self._busy: dict[Future[Result | None], _Job] = {}
        for runner in self._others:
            self._busy[self._threads.submit(_start, runner)] = _Job(runner, None)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        # A thread whose process is killed returns, though it may first try another.
        while running := [job.runner for future, job in self._busy.items() if not future.done()]:
            for runner in running:
                runner.host.reaper.close()
            wait(self._busy, _POLL_SECONDS)
        self._threads.shutdown()
        for runner in self._others:
            runner.close()

    def run(
        self, cases: Iterable[AnyCase], rules: RuleLike, stopped: Callable[[], bool]
    ) -> Iterator[tuple[AnyCase, Result, Runner]]:
        """Each result as it comes, with its runner, which is the caller's until it asks for the next.

        Once `stopped` is true no case starts, but those under way are still given.
        """
        waiting = deque(cases)
        while (waiting and not stopped()) or any(job.case is not None for job in self._busy.values()):
            if not self._others:  # in this thread, where a debugger can stop in a rule
                case, runner = waiting.popleft(), self._idle[0]
                yield case, _run(runner, case, rules), runner
                continue
            while waiting and self._idle and not stopped():
                case, runner = waiting.popleft(), self._idle.pop()
                self._busy[self._threads.submit(_run, runner, case, rules)] = _Job(runner, case)
            if not (ended := wait(self._busy, _POLL_SECONDS, FIRST_COMPLETED).done):
                continue
            future = ended.pop()
            runner, done = self._busy.pop(future)
            if result := future.result():
                yield cast(AnyCase, done), result, runner
            self._idle.append(runner)


def _start(runner: Runner) -> None:
    runner.kernel()


def _run(runner: Runner, case: Case, rules: RuleLike) -> Result:
    return runner.run(case, rules, runner.kernel())
