"""What `check` shows: progress, the first failures, and then what was verified and what was left out."""

from __future__ import annotations

import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.meaning import query_length
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.launch.capture import printable
from fmha_harness.outcome import Outcome
from fmha_harness.report import text
from fmha_harness.report.result import Result
from fmha_harness.report.tally import Tally
from fmha_harness.wording import counted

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
        self._verified: defaultdict[str, set[object]] = defaultdict(set)
        self._left_out: Counter[str] = Counter()
        self._margin = 0.0
        self._recipe_errors: list[float] = []
        self._rows = Counter[str]()

    def add(self, case: FmhaArgs, result: Result) -> None:
        self.done += 1
        if result.outcome is Outcome.PASSED:
            self._note(case, result)
        elif not result.outcome.fails:
            self._left_out[f"{result.outcome}: {result.message}"] += 1
        else:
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
        lines = [""]
        if self._verified:
            lines += [f"Verified in {counted(tally.outcomes[Outcome.PASSED], 'case')}:"]
            lines += [f"  {name}: {_listing(values)}" for name, values in self._verified.items() if values]
            if self._rows["rows"]:
                share = self._rows["rows_checked"] / self._rows["rows"]
                lines.append(f"  rows compared: {share:.1%}; worst error: {self._margin:.2f} of its bound")
            if self._recipe_errors:
                typical = median(self._recipe_errors)
                lines.append(f"  error from quantizing the inputs, not charged to the kernel: {typical:.1%}")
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

    def _note(self, case: FmhaArgs, result: Result) -> None:
        verified = self._verified
        verified["precisions"].add(case.precision)
        others = {
            "paged KV": case.layout == "paged_kv",
            "GQA": case.num_kv_heads,
            "ragged batches": case.kv_lens,
            "gradients": case.backward,
        }
        verified["features"].update(needed_parameters(case), (name for name in others if others[name]))
        verified["head sizes"].add(case.head_dim)
        verified["queries"].update(case.q_lens or [query_length(case)])
        verified["keys"].update(case.kv_lens or [case.seq_len])
        if "recipe_error" in result.metrics:
            self._recipe_errors.append(result.metrics["recipe_error"])
        self._margin = max(self._margin, result.metrics.get("margin", 0))
        self._rows.update({name: int(result.metrics.get(name, 0)) for name in ("rows", "rows_checked")})

    def say(self, message: str) -> None:
        print("\r\x1b[K" * self._live + message, flush=True)


def _listing(values: set[object]) -> str:
    ordered = sorted(values)  # type: ignore[type-var]
    if len(ordered) > 12 and isinstance(ordered[0], int):
        return f"{len(ordered)} values from {ordered[0]} to {ordered[-1]}"
    return ", ".join(map(str, ordered))
