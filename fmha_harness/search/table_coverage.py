"""What a search of NVIDIA's binary has verified of its kernel table, and what it has not."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.devices.device import Device
from fmha_harness.kernels.binaries.sensitivity import longest_row
from fmha_harness.kernels.stock.optional import OPTIONAL_RULE
from fmha_harness.kernels.stock.table import HeadSize, KernelTable, Row, head_size, size_name
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.wording import counted, printable

_LONG_ROW = 8192
_LONG_ROWS = f"rows of more than {_LONG_ROW} keys"
_LISTED_ROWS, _ROWS_IN_VERDICT = 10, 2
_REACHING = (Outcome.PASSED, Outcome.UNVERIFIED, Outcome.MISMATCH, Outcome.XPASSED, Outcome.DRY_RUN)
"""An expected failure is not among them, since it may be a missing kernel."""


class TableCoverage:
    def __init__(self, table: KernelTable, device: Device) -> None:
        self._table, self._device = table, device
        self._rows = [row for row in table.rows if row.compute_cap == device.compute_cap]
        self._reached: set[tuple[Row, HeadSize]] = set()
        self._absent: defaultdict[str, set[Row]] = defaultdict(set)
        """The rows of which the build lacks an optional kernel, by the reason."""
        self._outcomes: defaultdict[str, set[Outcome]] = defaultdict(set)
        """By the name of a row, or of a kernel that the table does not list."""
        self._long_outcomes: defaultdict[str, set[Outcome]] = defaultdict(set)
        self._passed = Counter[str]()
        self._lengths: set[int] = set()

    def note(self, case: FmhaArgs, result: Result) -> None:
        """`case` is as the rules left it."""
        cap = self._device.compute_cap
        rows = self._table.find(case, cap)
        for name in [*map(_describe, rows)] or [self._table.selection(case).name(cap)]:
            self._outcomes[name].add(result.outcome)
            if min(longest_row(case), case.min_seq_len) > _LONG_ROW:
                self._long_outcomes[name].add(result.outcome)
        if (step := result.stopped_by) and step["rule"] == OPTIONAL_RULE:
            self._absent[step["reason"]].update(rows)
        if result.outcome in _REACHING:
            self._reached.update((row, head_size(case)) for row in rows)
        if result.outcome is Outcome.PASSED:
            self._passed[case.precision] += 1
            self._lengths.add(case.min_seq_len if case.fix_s else case.seq_len)

    def lines(self, *, dry_run: bool, unseen: str) -> list[str]:
        lines = []
        if self._passed:
            lines += [
                f"Verified in {counted(self._passed.total(), 'case')}, by the binary's own check:",
                f"  precisions: {', '.join(sorted(self._passed))}",
                f"  keys: {counted(len(self._lengths), 'length')} up to {max(self._lengths)}",
            ]
        if not dry_run:
            lines += ["Not tested:", *(f"  {line}" for line in (*self._untested(), printable(unseen)))]
        return [*lines, *self._table_lines(dry_run=dry_run)]

    def summary(self, *, dry_run: bool, unseen: str) -> dict[str, list[str]]:
        *missed, reached = self._table_lines(dry_run=dry_run)
        verified = (
            [", ".join(sorted(self._passed)), f"up to {max(self._lengths):,} keys"] if self._passed else []
        )
        return {
            "table": [reached.removeprefix("Kernel table: ")],
            "verified": [*verified, "by the binary's own check"] if verified else [],
            "not tested": [*missed, *([] if dry_run else [*self._untested(), printable(unseen)])],
        }

    def _table_lines(self, *, dry_run: bool) -> list[str]:
        name, arch = printable(self._table.name), self._device.arch
        if not self._rows:
            fix = "" if self._device.is_gpu else "; name the GPU with --mock-gpu"
            return [f"Kernel table: {name} has no rows for {arch}, so none was required{fix}"]
        reached = {row for row, _ in self._reached}
        explained = reached.union(*self._absent.values())
        missed = [row for row in self._rows if row not in explained]
        lines = [f"Not reached: {_describe(row)}" for row in missed[:_LISTED_ROWS]]
        verb = "would reach" if dry_run else "reached"
        sizes = sum(len(row.head_sizes) for row in self._rows)
        return [
            *lines,
            f"Kernel table: {verb} {len(reached)} of {len(self._rows)} rows of {name} for {arch} "
            f"(counting head sizes, {len(self._reached)} of its {sizes} kernels)",
        ]

    def unverified_parts(self) -> list[str]:
        if self._absent and not self._passed:
            return [f"{self._device.arch}, as {next(iter(self._absent))}"]
        kernels = _without_pass(self._outcomes, Outcome.UNVERIFIED)
        parts = [f"the kernels {_some(kernels)}"] if kernels else []
        if long := [
            name for name in _without_pass(self._long_outcomes, Outcome.UNVERIFIED) if name not in kernels
        ]:
            parts.append(f"{_LONG_ROWS} in {_some(long)}" if self._has_long_pass() else _LONG_ROWS)
        return parts

    def caveats(self) -> list[str]:
        xfailed = _without_pass(self._outcomes, Outcome.XFAILED)
        caveats = [f"the kernels {_some(xfailed)} only xfailed"] if xfailed else []
        if absent := set().union(*self._absent.values()):
            caveats.append(f"the build lacks optional kernels in {counted(len(absent), 'row')} of the table")
        return caveats

    def _untested(self) -> list[str]:
        lines = [
            f"kernels in {counted(len(rows), 'row')} of the table: {reason}"
            for reason, rows in self._absent.items()
        ]
        short = [
            name
            for name in map(_describe, self._rows)
            if Outcome.PASSED in self._outcomes.get(name, ())
            and Outcome.PASSED not in self._long_outcomes.get(name, ())
        ]
        if self._passed and not self._has_long_pass():
            lines.append(f"{_LONG_ROWS}: no such case passed")
        elif short:
            lines.append(f"{_LONG_ROWS} in {_some(short)}: no such case passed")
        return lines

    def _has_long_pass(self) -> bool:
        return any(Outcome.PASSED in outcomes for outcomes in self._long_outcomes.values())


def _without_pass(outcomes: dict[str, set[Outcome]], outcome: Outcome) -> list[str]:
    return [name for name, met in outcomes.items() if outcome in met and Outcome.PASSED not in met]


def _some(names: Sequence[str]) -> str:
    others = len(names) - _ROWS_IN_VERDICT
    return " and ".join(names[:_ROWS_IN_VERDICT]) + (f", and {others} more" if others > 0 else "")


def _describe(row: Row) -> str:
    return f"{row.family} d={','.join(map(size_name, row.head_sizes))}"
