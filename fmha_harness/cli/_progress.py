"""What `check` shows: progress, the first failures, and then what was verified and what was left out."""

from __future__ import annotations

import sys
import time
from collections import Counter
from pathlib import Path

from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.wording import printable

_FAILURES_IN_FULL = 3
_FAILURES_IN_BRIEF = 20
_PIPED_UPDATES = 10


class Progress:
    def __init__(self, total: int, cwd: Path) -> None:
        self.done = 0
        self._total, self._cwd = total, cwd
        self._started = time.monotonic()
        self._live = sys.stdout.isatty()
        self._failed = 0
        self._left_out: Counter[str] = Counter()

    def add(self, result: Result) -> None:
        self.done += 1
        if not result.outcome.fails and result.outcome is not Outcome.PASSED:
            self._left_out[f"{result.outcome}: {result.message}"] += 1
        elif result.outcome.fails:
            self._failed += 1
            if self._failed <= _FAILURES_IN_FULL:
                self.say(f"\n{text.failure(result, self._cwd)}\n")
            elif self._failed <= _FAILURES_IN_BRIEF:
                self.say(f"{result.outcome}: {result.id}: {printable(result.message)[:160]}")
        status = (
            f"[{self.done}/{self._total}] {self._failed} failed, {time.monotonic() - self._started:.0f} s"
        )
        if self._live:
            print(f"\r\x1b[K{status}", end="", flush=True)
        elif self.done % max(self._total // _PIPED_UPDATES, 1) == 0:
            print(status, flush=True)

    def summary(self, tally: Tally) -> list[str]:
        lines: list[str] = []
        if self.done < self._total:
            self._left_out["not reached: the run was stopped"] = self._total - self.done
        if self._left_out:
            lines += [
                "Left out:",
                *(f"  {count:4} {printable(why)}" for why, count in self._left_out.items()),
            ]
        lines += [f"warning: {printable(warning)}" for warning in tally.warnings]
        counts = ", ".join(f"{tally.outcomes[o]} {o}" for o in Outcome if tally.outcomes[o])
        verdict = (
            "FAILED"
            if tally.failed
            else "OK"
            if tally.executed and self.done == self._total
            else "INCOMPLETE"
        )
        return [*lines, f"{verdict}: {counts or 'no case'} in {time.monotonic() - self._started:.1f} s"]

    def say(self, message: str) -> None:
        print("\r\x1b[K" * self._live + message, flush=True)
