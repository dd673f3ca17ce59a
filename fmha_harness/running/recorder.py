"""Where a run's results go: into its tally, and into its report if it has one."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from fmha_harness.filters.waivers.waiver import idle_notices
from fmha_harness.kernels.resolve import DEFAULT_KERNEL
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.results.writer import CARRIED, ReportLine, ReportWriter
from fmha_harness.running.fingerprint import harness_digest
from fmha_harness.running.resume import environment_marks
from fmha_harness.running.runner import Runner
from fmha_harness.version import harness_version


class Recorder:
    def __init__(self, runner: Runner, report: Path | None) -> None:
        """Refuses at once a report that can't be written, or that another run is writing."""
        self.tally = Tally()
        self._runner = runner
        self.warn(*runner.earlier.notices)
        self._heard: set[str] = set()
        """The rules that had an opinion on some case."""
        self._run = _describe(runner) if report or runner.settings.resume else {}
        self._builds: set[tuple[str, str | None]] = set()
        self._writer: ReportWriter | None = None
        self._opening: list[ReportLine] = []
        """The report's first lines, until they are written."""
        if report:
            carried = [(CARRIED, result.to_json()) for result in runner.earlier.to_carry(report)]
            self._opening = [("run", self._run), *carried]
            self._writer = ReportWriter(report)
            if not self._writer.holds_report:
                self.begin()

    def begin(self) -> None:
        """The run has something to do. Until then an earlier report is kept, in case of a mistyped `-m`."""
        opening, self._opening = self._opening, []
        if self._writer and opening:
            self._writer.begin(opening)

    def add(self, result: Result) -> None:
        self.tally.add(result)
        self._heard.update(step["rule"] for step in result.rules)
        if result.executed:
            self._builds.add((result.kernel, result.build))
        if self._writer:
            self.note("case", result.to_json())

    def add_uncollected(self, test_file: str, traceback: str) -> None:
        """Its cases are unknown, so one error stands for them all."""
        self.add(Result.of_uncollected(test_file, traceback, self._runner.settings.kernel or DEFAULT_KERNEL))

    def note(self, line_type: str, fields: dict[str, Any]) -> None:
        if self._opening and line_type == "shard" and not fields["total"]:
            self._opening.append((line_type, fields))  # a shard of nothing is no reason to begin
        elif self._writer:
            self.begin()
            self._writer.write(line_type, fields)

    def close(self, *, complete: bool) -> None:
        """`complete` is false for a run that was stopped before its last case."""
        runner, tally = self._runner, self.tally
        if len(runner.earlier) and tally.executed and not tally.resumed:
            self.warn(f"nothing was resumed: {runner.earlier.changes(self._run, self._builds)}")
        if tally.outcomes and not runner.settings.disable_rules:
            self.warn(*idle_notices(runner.waivers, self._heard))
        writer, self._writer = self._writer, None
        if writer:
            with writer:
                if self._opening:
                    self.warn(f"nothing was run, so {writer.path} still holds the earlier run")
                else:
                    writer.write("summary", {**tally.to_json(), "complete": complete})

    def warn(self, *warnings: str) -> None:
        self.tally.warnings.update(dict.fromkeys(warnings))


def _describe(runner: Runner) -> dict[str, Any]:
    settings = runner.settings
    return {
        "version": harness_version(),
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "kernel": settings.kernel or DEFAULT_KERNEL,
        "device": str(runner.simulated or runner.host.machine.device),
        "rules_device": str(settings.mock) if settings.mock else None,
        "gates": sorted(runner.host.gates),
        "table": runner.host.table.name,
        "dry_run": settings.dry_run,
        "disable_rules": settings.disable_rules,
        "wrap": runner.wrapper and str(runner.wrapper),
        "harness": harness_digest(),
        "environment": environment_marks(),
    }
