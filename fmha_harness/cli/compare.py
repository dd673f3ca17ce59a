"""Compare two reports: changed outcomes, cases that disappeared, and times. Exits 1 on a regression."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from fmha_harness.cli._scope import tell
from fmha_harness.errors import HarnessError
from fmha_harness.reporting.speed.comparison import Pair, RunComparison
from fmha_harness.reporting.speed.verdict import DEFAULT_TOLERANCE, Speed
from fmha_harness.reporting.triage.run import read_run
from fmha_harness.results.text import table
from fmha_harness.wording import counted, printable

_SHOWN = 100


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("old", metavar="OLD", type=Path, help="the earlier report")
    add("new", metavar="NEW", type=Path, help="the later one")
    add(
        "--tolerance",
        metavar="PERCENT",
        type=_read_percent,
        default=DEFAULT_TOLERANCE,
        help=f"a smaller change of time counts as none (default: {DEFAULT_TOLERANCE * 100:g})",
    )
    add("--allow-missing", action="store_true", help="a case that passed may now be skipped or absent")
    add("--all", action="store_true", help=f"show every row, not the first {_SHOWN} of each table")


def execute(args: argparse.Namespace) -> int:
    old, new = read_run(args.old), read_run(args.new)
    tell(dict.fromkeys(old.notices + new.notices))
    found = RunComparison(old.results, new.results, args.tolerance)
    if not found.shared:
        raise HarnessError(f"{args.old} and {args.new} have no case in common; compare two runs of one sweep")
    for warning in found.warnings:
        print(f"warning: {printable(warning)}")

    def show(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        if rows:
            shown = rows if args.all else rows[:_SHOWN]
            more = [f"and {len(rows) - len(shown)} more; --all shows them"] if len(shown) < len(rows) else []
            print(*table([f"{title} ({len(rows)})", *headers], shown), *more, "", sep="\n")

    show("changed outcome", ["old", "new"], _outcomes(found.changed))
    show("disappeared", ["old"], [row[:2] for row in _outcomes(found.disappeared)])
    show(
        "new and failing", ["new"], [row[::2] for row in _outcomes([p for p in found.added if p.newly_fails])]
    )
    order = list(Speed)
    measured = sorted(
        ((pair, change) for pair, change in found.timings if change.most < math.inf),
        key=lambda item: (order.index(item[1].speed), -abs(math.log(item[1].ratio))),
    )
    rows = [
        (
            pair.name,
            *(f"{result.metrics['time_us']:.1f}" for result in (pair.old, pair.new) if result),
            f"{change.ratio - 1:+.1%}",
            f"{change.least - 1:+.0%} to {change.most - 1:+.0%}",
            change.speed.value,
        )
        for pair, change in measured
    ]
    show("timed", ["old us", "new us", "change", "within noise", "verdict"], rows)
    print(
        f"{counted(found.shared, 'case')} in both, {len(found.changed)} changed outcome, "
        f"{len(found.disappeared)} disappeared, {len(found.added)} new"
    )
    if found.timings:
        print("times:", ", ".join(f"{found.speeds[s]} {s.value}" for s in Speed if found.speeds[s]))
    if once := len(found.timings) - len(measured):
        print(f"{once} of these were timed only once; cases marked `bench` are timed in rounds")
    regressions = found.regressions(allow_missing=args.allow_missing)
    if broken := set(new.failed_tests) - set(old.failed_tests):
        regressions.append(f"{len(broken)} newly failing outside of any case")
    print(f"REGRESSED: {', '.join(regressions)}" if regressions else "OK: no regression")
    return 1 if regressions else 0


def _outcomes(pairs: Sequence[Pair]) -> list[tuple[object, ...]]:
    worst_first = sorted(pairs, key=lambda pair: (not pair.newly_fails, not pair.lost))
    return [(name, old and old.outcome, new and new.outcome) for name, old, new in worst_first]


def _read_percent(text: str) -> float:
    try:
        if 0 < (percent := float(text.removesuffix("%"))) < math.inf:
            return percent / 100
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0")
