"""Join the reports of a run's shards. A missing shard or case is an error."""

import argparse
import os
from pathlib import Path

from fmha_harness.cli._scope import tell
from fmha_harness.errors import HarnessError
from fmha_harness.results import text
from fmha_harness.results.merging import Merge
from fmha_harness.results.writer import ReportWriter
from fmha_harness.running.settings import read_count

_SHOWN_FAILURES = 50


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reports", metavar="REPORT", nargs="+", type=Path, help="one for each shard")
    add("-o", "--output", metavar="FILE", type=Path, help="write the joined report here")
    add(
        "--min-executed",
        metavar="N",
        type=read_count,
        default=1,
        help="fail if the shards together executed fewer cases, unless they were dry runs (default: 1)",
    )


def execute(args: argparse.Namespace) -> int:
    if args.output and os.path.realpath(args.output) in map(os.path.realpath, args.reports):
        raise HarnessError(f"{args.output} is also one of the reports to merge; name another output")
    merge = Merge(args.reports)
    tell(merge.notices)
    if args.output:
        with ReportWriter(args.output) as writer:
            writer.begin(merge.lines())
    print(*text.summary(merge.tally), sep="\n")
    failures = merge.failures + [(test, "failed outside any case") for test in merge.failed_tests]
    if failures:
        print("", *text.table([f"{len(failures)} failed", "outcome"], failures[:_SHOWN_FAILURES]), sep="\n")
    shortfall = None if merge.dry_run else merge.tally.shortfall(args.min_executed, "--min-executed")
    if shortfall:
        print(f"FAILED: {shortfall}")
    return 1 if failures or shortfall else 0
