"""What a check says at its end: the findings, and what was and was not verified."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from fmha_harness.kernels.python.warm import CLAIMS_RULE, FAR_MEMORY_RULE, OWN_CHECKS_RULE
from fmha_harness.results import text
from fmha_harness.results.finding import Finding
from fmha_harness.results.tally import Tally
from fmha_harness.search.start import Search
from fmha_harness.wording import counted, shortened

_LABEL, _WIDTH = 12, 160
_MOST_LIMITS = 4


def labelled(label: str, parts: Iterable[str]) -> list[str]:
    """No lines if there are no parts."""
    first = f"{label}:".ljust(_LABEL) if len(label) < _LABEL - 1 else f"{label}: "
    return textwrap.wrap(
        "; ".join(parts),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=" " * _LABEL,
        break_long_words=False,
        break_on_hyphens=False,
    )


def finding_lines(findings: Sequence[Finding], cwd: Path) -> list[str]:
    lines = []
    for number, finding in enumerate(findings, 1):
        heading, *details = text.finding(finding, cwd)
        lines += ["", f"{number}. {heading}", *(f" {detail}" for detail in details)]
    return [*lines, ""] if lines else []


def coverage_lines(
    search: Search, tally: Tally, limits: Iterable[str], *, unreached: int, details: bool
) -> list[str]:
    """`limits` are the kernel's own checks that refused a case."""
    by_line = list({limit.partition(": ")[0]: limit for limit in reversed(list(limits))}.values())[::-1]
    shown = by_line if details else by_line[:_MOST_LIMITS]
    shown += (
        [f"and {counted(len(by_line) - len(shown), 'more check')}; see -v"]
        if len(shown) < len(by_line)
        else []
    )
    lines = [line for limit in shown for line in labelled("limits", [limit])]
    lines = [line if not at else " " * _LABEL + line[_LABEL:] for at, line in enumerate(lines)]
    if details:
        left_out = [
            *tally.left_out.items(),
            *([("not reached: the run was stopped", unreached)] if unreached else []),
        ]
        lines += search.closing_lines()
        lines += ["Left out:", *(f"  {count:4} {why}" for why, count in left_out)] if left_out else []
    else:
        summary = search.summary()
        rules = [rule for rule in tally.stops if rule not in (CLAIMS_RULE, FAR_MEMORY_RULE, OWN_CHECKS_RULE)]
        summary["not tested"][:0] = [f"what these rules skip: {', '.join(rules)}"] if rules else []
        if any(outcome.fails for outcome in +tally.outcomes):  # a feature may have passes and failures
            summary = {
                "searched" if label == "verified" else label: parts for label, parts in summary.items()
            }
        lines += [line for label, parts in summary.items() for line in labelled(label, parts)]
        others = [why for why in tally.left_out if not why.startswith("skipped") or not tally.executed]
        more = [f"and {counted(len(others) - 2, 'other reason')}; see -v"] if len(others) > 2 else []
        lines += labelled(
            "left out", [*(f"{tally.left_out[why]} {shortened(why)}" for why in others[:2]), *more]
        )
    return [*lines, *text.notes(tally, brief=not details)]
