"""What changed between two runs: outcomes, cases and times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fmha_harness.reporting.speed.verdict import Speed, SpeedChange, compare_times, has_time
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result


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


class RunComparison:
    def __init__(self, old: Sequence[Result], new: Sequence[Result], tolerance: float) -> None:
        before, after = _by_name(old, new)
        pairs = [Pair(name, before.get(name), after.get(name)) for name in before | after]
        self.shared = len(before.keys() & after.keys())
        self.changed = [p for p in pairs if p.old and p.new and p.old.outcome is not p.new.outcome]
        self.disappeared = [pair for pair in pairs if pair.new is None]
        self.added = [pair for pair in pairs if pair.old is None]
        self.newly_failing = sum(pair.newly_fails for pair in pairs)
        self.lost = sum(pair.lost for pair in pairs)
        timed = [(p, p.old, p.new) for p in pairs if p.old and p.new and _timed(p.old) and _timed(p.new)]
        self.timings: list[tuple[Pair, SpeedChange]] = [
            (pair, compare_times(then.metrics, now.metrics, tolerance))
            for pair, then, now in timed
            if then.id == now.id
        ]
        self.speeds = Counter(change.speed for _, change in self.timings)
        self.warnings = _differences(old, new)
        if changed := len(timed) - len(self.timings):
            self.warnings.append(
                f"{changed} timed tests have another case now, so their times are not compared"
            )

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


def _by_name(*runs: Sequence[Result]) -> list[dict[str, Result]]:
    """A test's name outlives a change to its rules, which may change the id of its case.

    What tells namesakes apart in one run is added in both, so that neither order nor absence mixes them up.
    """
    by_test = all(result.test for results in runs for result in results)
    named = [[(str(result.test if by_test else result.id), result) for result in results] for results in runs]
    for field in ("kernel", "device", "id"):
        shared: set[str] = set()
        for entries in named:
            kinds = Counter(name for name, _ in {(name, getattr(result, field)) for name, result in entries})
            shared.update(name for name, count in kinds.items() if count > 1)
        named = [[(f"{n} {getattr(r, field)}" if n in shared else n, r) for n, r in some] for some in named]
    return [dict(_numbered(entries)) for entries in named]


def _numbered(entries: list[tuple[str, Result]]) -> Iterator[tuple[str, Result]]:
    seen = Counter[str]()
    for name, result in entries:
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})", result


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
