"""Reruns a failing case, to learn if it always fails, needs certain earlier calls, or is intermittent."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.python.protocol import ORACLE_FAULTS
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import counted

_RERUN_OUTCOMES = (*ORACLE_FAULTS, Outcome.CRASH, Outcome.ERROR)
_RERUNS, _RERUNS_WHEN_LATE = 6, 3
"""To blame earlier calls, the case must fail after them, and pass alone, this many times each. A failure
that comes half of the time does both once in 4,096."""
_MOST_STUDIED, _MOST_ON_ONE_PATH = 12, 3
"""How many failures get fresh workers: in a run, and of one kind, so that one kind can't use them all up."""
_SECONDS = 60.0
"""For all the fresh workers of a run. A launch that has begun may take its own timeout."""
_LONGEST_HISTORY = 2000
_LONGEST_REPRODUCER = 32
_AFTER = "-x-after"


class OutOfTime(Exception):
    pass


class Rerun(NamedTuple):
    reading: Reading
    is_steady: bool
    """Whether the worker fails so every time. Otherwise a pass in an experiment would mean nothing."""


class Rerunner:
    def __init__(self, launch_fresh: Callable[[list[str]], Reading]) -> None:
        self.state_matters = False
        """Whether some failure has depended on what its worker ran before."""
        self.saw_intermittent = False
        self._launch_fresh = launch_fresh
        self._seen = Counter[tuple[Outcome, str | None]]()
        self._studied, self._seconds, self._deadline = 0, _SECONDS, 0.0

    def is_familiar(self, failure: Reading) -> bool:
        """Whether several failures have been rerun, this kind too, and each of them was steady."""
        is_known = any(outcome is failure.outcome for outcome, _ in self._seen)
        is_enough = self._seen.total() >= _MOST_ON_ONE_PATH * 2
        return is_known and is_enough and not (self.state_matters or self.saw_intermittent)

    def rerun(
        self,
        failure: Reading,
        history: Sequence[list[str]],
        flags: list[str],
        launch_again: Callable[[], Reading | None],
    ) -> Rerun:
        """`launch_again` uses the worker that failed, after `history`, and gives None once that has ended."""
        if failure.outcome not in _RERUN_OUTCOMES:
            return Rerun(failure, is_steady=False)
        self._seen[failure.outcome, failure.path] += 1
        is_new = self._seen[failure.outcome, failure.path] <= _MOST_ON_ONE_PATH and self._seconds > 0
        is_new &= self._studied < _MOST_STUDIED
        started, endings = time.monotonic(), [_failure_signature(failure)]
        while len(endings) <= _RERUNS and (again := launch_again()):
            endings.append(_failure_signature(again))
            if len(set(endings)) == 1 and not (is_new or self.saw_intermittent):
                break
        changes = len(list(groupby(endings))) - 1
        is_steady = len(endings) > 1 and not changes
        self._deadline = started + self._seconds
        if changes > 1:  # a cache that fills, or a first call, explains one change at most
            reading = self._intermittent(failure)
        elif is_new and (history or not is_steady):
            self._studied += 1
            reading = self._in_fresh_workers(failure, history, flags, is_steady=is_steady)
            self.state_matters |= bool(changes) and not reading.intermittent
        elif changes and (self.saw_intermittent or not self.state_matters):
            reading = self._intermittent(failure)
        elif self.state_matters and history:
            doubt = "like an earlier failure of this run, this one may depend on the calls before it"
            reading, is_steady = _noted(failure, doubt), False
        else:
            reading = failure
        if is_new:
            self._seconds = self._deadline - time.monotonic()
        return Rerun(reading, is_steady and reading is failure and not self.saw_intermittent)

    def _in_fresh_workers(
        self, failure: Reading, history: Sequence[list[str]], flags: list[str], *, is_steady: bool
    ) -> Reading:
        """Reruns it in new workers, as the reproducer will: first alone, then after earlier calls."""
        if (alone := self._launch_fresh(flags)).outcome.fails:
            repeats = is_steady or self._always(
                lambda: _failure_signature(self._launch_fresh(flags)) == _failure_signature(alone)
            )
            return failure if repeats else self._intermittent(failure)
        *own, last = _calls(flags)

        def fails_after(calls: Sequence[str]) -> bool:
            earlier = [word for call in (*calls, *own) for word in (_AFTER, call)]
            return self._launch_fresh([*last.split(), *earlier]).outcome is failure.outcome

        def fails_in_time(calls: Sequence[str]) -> bool:
            if time.monotonic() > self._deadline:
                raise OutOfTime
            return fails_after(calls)

        earlier = [call for launch in history for call in _calls(launch)]
        needed = _needed_calls(earlier[-_LONGEST_HISTORY:], fails_in_time) if earlier else None
        if not needed or not self._always(
            lambda: fails_after(needed) and not self._launch_fresh(flags).outcome.fails
        ):
            return self._intermittent(failure)
        self.state_matters = True
        note = f"it passes alone, and fails after {counted(len(needed), 'earlier case')}"
        if len(needed) > _LONGEST_REPRODUCER:
            return _noted(failure, f"{note}, which are too many for a reproducer")
        return replace(_noted(failure, f"{note}: see {_AFTER}"), after=[*needed, *own])

    def _always(self, holds: Callable[[], bool]) -> bool:
        return all(
            holds()
            for done in range(_RERUNS)
            if done < _RERUNS_WHEN_LATE or time.monotonic() < self._deadline
        )

    def _intermittent(self, failure: Reading) -> Reading:
        self.saw_intermittent = True
        note = (
            "the same inputs pass at other times, and no earlier calls were found that decide it. "
            "Suspect a race, or uninitialized memory; the reproducer may need several tries"
        )
        return replace(_noted(failure, note), message=as_intermittent(failure.message), intermittent=True)


def as_intermittent(message: str) -> str:
    return f"intermittent: {message}"


def _failure_signature(reading: Reading) -> tuple[bool, str | None, bool]:
    """Whether and where it failed. Probes come in a fixed order, so a later failure passed this one."""
    return reading.outcome.fails, reading.probe, reading.fault == "repeat"


def _noted(failure: Reading, note: str) -> Reading:
    return replace(failure, output=f"{failure.output}\nHistory.......: {note}".lstrip())


def _calls(flags: list[str]) -> Iterator[str]:
    """The cases that one launch runs, in order."""
    own, words = [], iter(flags)
    for word in words:
        if word == _AFTER:
            yield next(words)
        else:
            own.append(word)
    yield " ".join(own)


def _needed_calls(history: Sequence[str], fails_after: Callable[[Sequence[str]], bool]) -> list[str] | None:
    """The fewest of `history` after which a case fails, which passes alone. None if even all do not do it.

    Recent calls are the likeliest, and the cheapest to try, so this looks for the shortest failing end of
    the history. That end's first call is needed, and the search goes on among the later ones.
    `fails_after` may raise OutOfTime, and then the shortest failing sequence so far is the result.
    """
    needed: list[str] = []
    rest, best = list(history), None

    def fails(count: int) -> bool:
        nonlocal best
        calls = needed + rest[len(rest) - count :]
        if calls == best or fails_after(calls):
            best = calls
            return True
        return False

    try:
        while not needed or not fails(0):
            too_few, enough = 0, 1
            while not fails(enough):
                if enough >= len(rest):
                    return best
                too_few, enough = enough, min(4 * enough, len(rest))
            while enough - too_few > 1:
                middle = (too_few + enough) // 2
                too_few, enough = (too_few, middle) if fails(middle) else (middle, enough)
            needed.append(rest[-enough])
            rest = rest[len(rest) - enough + 1 :]
    except OutOfTime:
        pass
    return best
