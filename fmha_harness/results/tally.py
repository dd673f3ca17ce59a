"""Counts a run's results, in memory that does not grow with their number."""

from collections import Counter
from typing import Any

from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result

_MOST_WARNINGS = 50


class Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.stops: Counter[str] = Counter()
        """Cases skipped or mocked, by rule."""
        self.first_reasons: dict[str, str] = {}
        self.launches: Counter[tuple[str, bool, str]] = Counter()
        """Cases executed, by kernel, whether it is the bundled one, and device."""
        self.reused = 0
        """Executed cases that took the outcome of an identical launch in this run."""
        self.resumed = 0
        """Those that took it from an earlier run."""
        self.retried = 0
        self.warnings: dict[str, None] = {}

    @property
    def executed(self) -> int:
        return self.launches.total()

    @property
    def failed(self) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome.fails)

    def add(self, result: Result) -> None:
        self.outcomes[result.outcome] += 1
        if result.executed:
            self.launches[result.kernel, result.bundled, result.device] += 1
            self.reused += result.reused and not result.resumed
            self.resumed += result.resumed
            self.retried += result.attempts > 1 and not result.reused
        if step := result.stopped_by:
            self.stops[step["rule"]] += 1
            self.first_reasons.setdefault(step["rule"], step["reason"])
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.update(dict.fromkeys(result.warnings))

    def shortfall(self, least: int, option: str = "--fmha-min-executed") -> str | None:
        """Why the run proves too little, if it does."""
        if self.executed >= least:
            return None
        text = f"{self.executed} cases were executed, but at least {least} must be ({option})"
        stops = ", ".join(f"{rule} ({count})" for rule, count in self.stops.most_common())
        return f"{text}; stopped by {stops}" if stops else text

    def to_json(self) -> dict[str, Any]:
        return {
            "outcomes": {outcome.value: count for outcome, count in self.outcomes.items()},
            "executed": self.executed,
            "reused": self.reused,
            "resumed": self.resumed,
            "stopped_by": dict(self.stops),
        }
