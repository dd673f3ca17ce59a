"""What changed between two runs: outcomes, cases and times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fmha_harness.outcome import Outcome
from fmha_harness.report.result import Result
from fmha_harness.speed.verdict import Change, Speed, has_time, judge


class Pair(NamedTuple):
    name: str
    old: Result | None
    new: Result | None

    @property
    def newly_fails(self) -> bool:
        return bool(self.new and self.new.outcome.fails and not (self.old and self.old.outcome.fails))

    @property
    def lost(self) -> bool:
        """It was verified, and now it is not, though nothing fails."""
        now = self.new and (self.new.outcome.fails or self.new.outcome is Outcome.PASSED)
        return bool(self.old and self.old.outcome is Outcome.PASSED and not now)


class Comparison:
    def __init__(self, old: Sequence[Result], new: Sequence[Result], tolerance: float) -> None:
        by_test = all(result.test for results in (old, new) for result in results)
        before, after = _by_name(old, by_test), _by_name(new, by_test)
        pairs = [Pair(name, before.get(name), after.get(name)) for name in before | after]
        self.shared = len(before.keys() & after.keys())
        self.changed = [p for p in pairs if p.old and p.new and p.old.outcome is not p.new.outcome]
        self.disappeared = [pair for pair in pairs if pair.new is None]
        self.added = [pair for pair in pairs if pair.old is None]
        self.newly_failing = sum(pair.newly_fails for pair in pairs)
        self.lost = sum(pair.lost for pair in pairs)
        self.timings: list[tuple[Pair, Change]] = [
            (pair, judge(pair.old.metrics, pair.new.metrics, tolerance))
            for pair in pairs
            if pair.old and pair.new and pair.old.id == pair.new.id and _timed(pair.old) and _timed(pair.new)
        ]
        self.speeds = Counter(change.speed for _, change in self.timings)
        self.warnings = _differences(old, new)

    def regressions(self, *, allow_missing: bool) -> list[str]:
        counts = (
            (self.newly_failing, "newly failing"),
            (0 if allow_missing else self.lost, "no longer verified"),
            (self.speeds[Speed.SLOWER], "slower"),
        )
        return [f"{count} {words}" for count, words in counts if count]


def _timed(result: Result) -> bool:
    """The time of a wrong answer means nothing."""
    return result.outcome is Outcome.PASSED and has_time(result.metrics)


def _by_name(results: Sequence[Result], by_test: bool) -> dict[str, Result]:
    """A test's name outlives a change to its rules, which may change the id of its case."""
    sizes, seen, named = Counter(result.test for result in results), Counter[str](), {}
    for result in results:
        name = result.id
        if by_test:
            name = f"{result.test} {name}" if sizes[result.test] > 1 else str(result.test)
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} ({seen[name]})"] = result
    return named


def _differences(old: Sequence[Result], new: Sequence[Result]) -> list[str]:
    warnings = []
    for field, words, consequence in (
        ("device", "devices", "outcomes and times may differ for that reason alone"),
        ("host", "machines", "times may differ for that reason alone"),
    ):
        before, after = (_values(results, field) for results in (old, new))
        if before and after and before != after:
            warnings.append(
                f"the {words} differ: {', '.join(before)} then, {', '.join(after)} now; {consequence}"
            )
    if resumed := sum(result.resumed and has_time(result.metrics) for result in new):
        warnings.append(f"{resumed} of the new times were taken over from an earlier run, not measured")
    return warnings


def _values(results: Sequence[Result], field: str) -> list[str]:
    launched = [result for result in results if result.executed] or results
    return sorted({value for result in launched if (value := getattr(result, field))})
