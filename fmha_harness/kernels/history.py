"""Finds the earlier calls that a failure needs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fmha_harness.kernels.dialect import Reading
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import counted

_MOST_HUNTS, _MOST_ON_ONE_PATH = 12, 3
"""Many failures of one kind, which may be expected ones, leave some hunts for the next kind."""
_SECONDS = 60.0
"""For all the hunts of a run. A launch that has begun may take its own timeout."""
_LONGEST_HISTORY = 2000
_LONGEST_REPRODUCER = 32
_AFTER = "-x-after"


class OutOfTime(Exception):
    pass


class Hunts:
    """A failure in a warm worker is tried again in a fresh one, as its reproducer will be."""

    def __init__(self) -> None:
        self.found = False
        """Whether some failure did not happen in a fresh worker."""
        self._hunted = Counter[tuple[Outcome, str | None]]()
        self._seconds = _SECONDS

    def explain(
        self,
        failure: Reading,
        history: Sequence[list[str]],
        flags: list[str],
        launch_fresh: Callable[[list[str]], Reading],
    ) -> Reading:
        if failure.outcome not in (Outcome.MISMATCH, Outcome.CRASH, Outcome.ERROR) or not history:
            return failure
        kind = (failure.outcome, failure.path)
        if (
            self._hunted.total() == _MOST_HUNTS
            or self._hunted[kind] == _MOST_ON_ONE_PATH
            or self._seconds <= 0
        ):
            doubt = "like an earlier failure of this run, this one may need calls that came before it"
            return _noted(failure, doubt) if self.found else failure
        deadline = time.monotonic() + self._seconds
        try:
            return self._hunt(failure, history, flags, launch_fresh, deadline)
        finally:
            self._hunted[kind] += 1
            self._seconds = deadline - time.monotonic()

    def _hunt(
        self,
        failure: Reading,
        history: Sequence[list[str]],
        flags: list[str],
        launch_fresh: Callable[[list[str]], Reading],
        deadline: float,
    ) -> Reading:
        if launch_fresh(flags).outcome is not Outcome.PASSED:
            return failure
        self.found = True
        *own, last = _calls(flags)

        def fails_after(calls: Sequence[str]) -> bool:
            if time.monotonic() > deadline:
                raise OutOfTime
            earlier = [word for call in (*calls, *own) for word in (_AFTER, call)]
            return launch_fresh([*last.split(), *earlier]).outcome is failure.outcome

        earlier = [call for launch in history for call in _calls(launch)]
        needed = _needed_calls(earlier[-_LONGEST_HISTORY:], fails_after)
        if needed is None or len(needed) > _LONGEST_REPRODUCER:
            doubt = (
                "it passes in a fresh process, so it needs earlier calls that were not found, or is a race"
            )
            return _noted(failure, doubt)
        note = f"it passes alone, and fails after {counted(len(needed), 'earlier case')}: see {_AFTER}"
        return replace(_noted(failure, note), after=[*needed, *own])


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
