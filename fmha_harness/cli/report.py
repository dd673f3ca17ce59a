"""Group the failures of one or more reports, and write everything as one HTML page that works offline."""

import argparse
from functools import partial
from pathlib import Path

from fmha_harness.cli._confirm import add_confirm_options, confirmed_groups
from fmha_harness.cli._scope import tell
from fmha_harness.reporting.page.data import page_data
from fmha_harness.reporting.page.document import require_free, write_page
from fmha_harness.reporting.triage.run import read_runs
from fmha_harness.wording import counted, printable

_SHOWN_GROUPS = 20


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reports", metavar="REPORT", nargs="+", type=Path, help="JSON Lines, from any GPUs and kernels")
    add("-o", "--output", metavar="FILE", type=Path, default=Path("report.html"), help="default: report.html")
    add_confirm_options(parser, budget=0)


def execute(args: argparse.Namespace) -> int:
    require_free(args.output)
    runs = read_runs(args.reports)
    tell(notice for run in runs for notice in run.notices)
    data = page_data(runs, Path.cwd(), partial(confirmed_groups, runs, args=args))
    write_page(args.output, data)
    for found in data["findings"][:_SHOWN_GROUPS]:
        cases = counted(len(found["members"]), "case")
        print(printable(f"{found['severity']} in {found['kernel']}: {found['title']} ({cases})"))
    for group in data["groups"][:_SHOWN_GROUPS]:
        evidence = f" ({group['evidence']})" if group["evidence"] else ""
        print(printable(f"{group['outcome']} in {group['kernel']}: {group['headline']}{evidence}"))
    counts = f"{counted(len(data['id']), 'case')}, {len(data['commands'])} failed"
    print(printable("; ".join(filter(None, [f"Wrote {args.output}: {counts}", runs[0].parts_missing]))))
    return 0
