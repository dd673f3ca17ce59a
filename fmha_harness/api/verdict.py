"""What a check comes to: its verdict, and its closing lines."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from fmha_harness.results.finding import Finding
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.running.settings import Settings
from fmha_harness.search.start import Search
from fmha_harness.wording import counted, printable

_FEW_CASES = 20
_FEW_KEYS = 64
"""They fit in one tile of most kernels, so the loop over tiles never turns."""


@dataclass(frozen=True, repr=False)
class CheckResult:
    """True if the verdict is green. `print` it for all that `fmha-harness check` would say."""

    ok: bool
    counts: Counter[str]
    """Cases by outcome, as in `counts["passed"]`."""
    failures: list[Result]
    smallest: Result | None
    """The smallest case of the first finding."""
    verdict: str
    """The last line."""
    text: str
    findings: list[Finding]
    """The distinct faults, from the worst."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        """Short, since pytest cuts what it shows of a failed assertion."""
        shown = self.smallest or next(iter(self.failures), None)
        return printable(f"<{self.verdict}" + (f"; {shown.id}: {shown.message}>" if shown else ">"))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text)


def verdict_line(
    tally: Tally,
    settings: Settings,
    search: Search,
    *,
    most_keys: int,
    complete: bool,
    seconds: float,
    findings: int,
    cut_short: str | None,
) -> tuple[bool, str]:
    """Whether the check is green, and the line that says so. `most_keys` is the longest s that passed.

    `cut_short` says how far a search came that --max-time stopped.
    """
    simulated = next((f" on a {device}" for device in tally.simulated), "")
    counts = f"{tally.counts()} in {seconds:.1f} s{simulated}"
    counts += f"; {cut_short}" if cut_short else ""
    if tally.failed:
        return False, f"FAILED: {counted(findings, 'finding')}: {counts}"
    if not complete:
        return False, f"INCOMPLETE: {counts}"
    partial = settings.dry_run or settings.shard
    if not partial and (parts := search.unverified_parts()):
        return False, f"UNVERIFIED: {counts}: no case was verified for {'; '.join(parts)}"
    least = int(not partial) if settings.min_passed is None else settings.min_passed
    if few := tally.too_few_passed(least, "--min-passed"):
        return False, f"FAILED: {counts}: {few}"
    if not tally.passed:
        return True, f"{'DRY RUN' if settings.dry_run else 'NOTHING VERIFIED'}: {counts}"
    caveats, total = [] if partial else search.caveats(), tally.outcomes.total()
    are_few = tally.passed < max(_FEW_CASES, total / 4)
    if not partial and (are_few or most_keys <= _FEW_KEYS):
        which = f"only {tally.passed} of {total} cases passed, none" if are_few else "no case passed"
        little = f"little was verified: {which} with more than {counted(most_keys, 'key')}"
        if most_keys == 1 and settings.min_passed is None:
            reason = f"{little}, where attention is a copy of v (--min-passed 1 accepts that)"
            return False, f"FAILED: {counts}: {reason}"
        caveats.insert(0, little)
    if tally.by_torch:
        caveats.append(f"in {counted(tally.by_torch, 'passed case')} it called torch's own attention")
    if tally.sampled:
        caveats.append(f"in {counted(tally.sampled, 'large case')} only some rows were compared")
    return True, f"OK: {counts}, but {'; '.join(caveats)}" if caveats else f"OK: {counts}"
