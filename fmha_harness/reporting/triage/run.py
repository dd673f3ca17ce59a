"""A report as a whole: its results, the cases behind them, and what is amiss with the file."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cases.fields import PRECISION
from fmha_harness.errors import CaseError, SetupError
from fmha_harness.kernels.binaries.decisive_data import blind_spot
from fmha_harness.results.finding import Finding
from fmha_harness.results.merging import some
from fmha_harness.results.reader import ReportReader
from fmha_harness.results.result import Result
from fmha_harness.results.shards import ShardRecord, missing_shards
from fmha_harness.wording import counted

_PRECISION_FLAGS = frozenset(PRECISION.bare_flags())
_CROSS_ID = re.compile(r"-skv\d")


@dataclass(frozen=True)
class ShrunkLine:
    """A `shrunk` line: the smallest form of a failure. It is not a case of the run."""

    of: str
    finished: bool
    result: Result


@dataclass(frozen=True)
class ReportedRun:
    path: Path
    results: list[Result]
    notices: list[str]
    started: str
    rules_disabled: bool
    wrapped: bool
    failed_tests: tuple[str, ...] = ()
    """Those that failed outside of their cases, as in a fixture or an assertion of their own."""
    shards: tuple[ShardRecord, ...] = ()
    shrunk: tuple[ShrunkLine, ...] = ()
    findings: tuple[Finding, ...] = ()
    parts_missing: str = ""
    """What the user must be told if other shards of its run were not read with it."""


def read_run(path: Path) -> ReportedRun:
    return read_runs([path])[0]


def read_runs(paths: Iterable[Path]) -> list[ReportedRun]:
    """Raises SetupError unless each file is a report, and holds a case or is a shard beside one that does."""
    runs = [_read(path) for path in {os.path.realpath(path): path for path in paths}.values()]
    if not any(run.results for run in runs):
        raise SetupError(f"{runs[0].path} holds no case: its shard got none; name the other shards too")
    if missing := missing_shards(shard for run in runs for shard in run.shards):
        parts = some([str(run.path) for run in runs if run.shards])
        partial = f"only part of a run is in {parts}: no report is given for shard {some(missing)}"
        runs[0] = replace(runs[0], notices=[*runs[0].notices, partial], parts_missing=partial)
    builds = {(r.kernel, r.build) for run in runs if run.shards for r in run.results if r.build}
    for kernel, count in Counter(kernel for kernel, _ in builds).items():
        if count > 1:
            runs[0].notices.append(f"these shards tested {count} different builds of {kernel}")
    return runs


def _read(path: Path) -> ReportedRun:
    reader = ReportReader(path)
    results, failed_tests, shards, shrunk, findings = [], [], [], [], []
    header: dict[str, object] = {}
    complete = earlier_complete = False  # reports may have been joined with `cat`
    for line in reader.lines():
        if line["type"] == "case":
            results.append(reader.result(line))
        elif line["type"] == "test" and line.get("status") == "failed":
            failed_tests.append(str(line.get("test")))
        elif line["type"] == "shard":
            shards.append(reader.shard(line))
        elif line["type"] == "shrunk":
            smallest = reader.result(line.get("case", {}))
            shrunk.append(ShrunkLine(str(line.get("of")), line.get("finished") is True, smallest))
        elif line["type"] == "finding":
            findings.append(reader.finding(line))
        elif line["type"] == "run":
            earlier_complete = not header or (complete and earlier_complete)
            header, complete = line, False
        elif line["type"] == "summary":
            complete = line.get("complete") is not False
    if not results and not (shards and complete and not failed_tests):
        cause = "its run selected none" if complete else "it was cut short before its first one ended"
        cause = f"{failed_tests[0][:200]} failed before it had one" if failed_tests else cause
        raise SetupError(f"{path} holds no case: {cause}; run it again")
    notices = list(reader.notices)
    if not complete or (header and not earlier_complete):
        notices.append(
            f"{path} is from a run that was stopped or cut short after {counted(len(results), 'case')}"
        )
    if failed_tests:
        named = some([test[:200] for test in failed_tests])
        notices.append(f"{path}: {named} failed outside of any case; see pytest's output")
    return ReportedRun(
        path,
        results,
        notices,
        str(header.get("started", "")),
        bool(header.get("disable_rules")),
        bool(header.get("wrap")),
        tuple(failed_tests),
        tuple(shards),
        tuple(shrunk),
        tuple(findings),
    )


def case_of(result: Result) -> Case | None:
    """The case after the rules' changes. Only its flags are taken from `argv`, never the program."""
    kind = FmhcaArgs if _CROSS_ID.search(result.id) else FmhaArgs
    with suppress(CaseError):
        if (flags := _flags(result.argv)) and ("-s-kv" in flags) == (kind is FmhcaArgs):
            launched = kind.from_flags(flags)
            if result.outcome.fails and launched.id != result.id:
                with suppress(CaseError):  # rules never see the data of a binary's second launch
                    named = kind.from_id(result.id)
                    if (blind := blind_spot(named)) and blind.decisive == launched:
                        return named
            return launched
    with suppress(CaseError):  # another dialect's flags, or none at all
        return kind.from_id(result.id)
    return None


def compute_cap(device: str) -> int:
    """Of a report's `device`: 80 for `A100 (sm80)`, and 0 for a CPU."""
    found = re.search(r"\bsm(\d{1,4})\)?$", device)
    return int(found[1]) if found else 0


def _flags(argv: Sequence[str]) -> Sequence[str]:
    """A case's flags open with its precision."""
    return next((argv[at:] for at, word in enumerate(argv) if word in _PRECISION_FLAGS), ())
