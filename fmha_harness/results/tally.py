"""Counts a run's results, in memory that does not grow with their number."""

from collections import Counter
from typing import Any

from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result, simulated_model

_MOST_TEXTS = 50
"""Of each kind, since a warning, a hint or a reason may differ from case to case."""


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
        self.left_out: Counter[str] = Counter()
        """Cases that neither passed nor failed, by outcome and reason."""
        self.hints: Counter[str] = Counter()
        """Failures, by the hint that they share."""
        self.by_torch = 0
        """Passes of a kernel that called torch's own attention."""
        self.sampled = 0
        """Passes in which only some of the rows were compared."""
        self._allowed: set[str] = set()
        self._needed: set[str] = set()

    @property
    def passed(self) -> int:
        return self.outcomes[Outcome.PASSED]

    @property
    def idle_allowances(self) -> list[str]:
        """A case that failed, or passed in an earlier run, may have needed any."""
        return [] if self.failed or self.resumed else sorted(self._allowed - self._needed)

    @property
    def simulated(self) -> list[str]:
        """The simulated GPUs on which cases ran."""
        return list(dict.fromkeys(device for _, _, device in self.launches if simulated_model(device)))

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
        if len(self.warnings) < _MOST_TEXTS:
            self.warnings.update(dict.fromkeys(result.warnings))
        self._allowed.update(result.allows)
        self._needed.update(result.needed)
        if result.outcome is Outcome.PASSED:
            self.by_torch += result.torch_attention is not None
            self.sampled += result.metrics.get("rows_checked", 0) < result.metrics.get("rows", 0)
        if result.outcome.fails:
            if result.hint and _has_room(self.hints, result.hint):
                self.hints[result.hint] += 1
        elif result.outcome not in (Outcome.PASSED, Outcome.DRY_RUN):
            why = f"{result.outcome}: {result.message}"
            self.left_out[
                why if _has_room(self.left_out, why) else f"{result.outcome}: for other reasons"
            ] += 1

    def counts(self) -> str:
        """As in `3 passed, 1 crash`."""
        return ", ".join(f"{self.outcomes[o]} {o}" for o in Outcome if self.outcomes[o]) or "no case"

    def too_few_passed(self, least: int, option: str) -> str | None:
        if self.passed >= least:
            return None
        found = f"only {self.passed} passed" if self.passed else "no case passed, so nothing is verified"
        return f"{found}; at least {least} must pass ({option})"

    def shortfall(self, least: int, option: str = "--fmha-min-executed") -> str | None:
        """Why the run proves too little, if it does."""
        if self.executed >= least:
            proves_nothing = least and not (self.passed or self.failed)
            return (
                f"no case passed, so nothing is verified: {self.counts()} ({option})"
                if proves_nothing
                else None
            )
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


def _has_room(texts: Counter[str], text: str) -> bool:
    return text in texts or len(texts) < _MOST_TEXTS
