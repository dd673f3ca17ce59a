"""Where a run's results go: into its tally, and into its report if it has one."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from fmha_harness.kernels.resolve import DEFAULT_KERNEL
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.results.writer import ReportWriter
from fmha_harness.running.resume import CARRIED
from fmha_harness.running.runner import Runner
from fmha_harness.version import harness_version


class Recorder:
    def __init__(self, runner: Runner, report: Path | None) -> None:
        self.tally = Tally()
        self.tally.warnings.update(dict.fromkeys(runner.earlier.notices))
        self._earlier = runner.earlier
        self._writer = None
        if report:
            carried = [(CARRIED, result.to_json()) for result in runner.earlier.to_carry(report)]
            self._writer = ReportWriter(report, [("run", _describe(runner)), *carried])

    def add(self, result: Result) -> None:
        self.tally.add(result)
        self.note("case", result.to_json())

    def note(self, line_type: str, fields: dict[str, Any]) -> None:
        if self._writer:
            self._writer.write(line_type, fields)

    def close(self, *, complete: bool) -> None:
        """`complete` is false for a run that was stopped before its last case."""
        if len(self._earlier) and self.tally.executed and not self.tally.resumed:
            self.tally.warnings[
                "nothing was resumed: the kernel, the device or the commands have changed"
            ] = None
        writer, self._writer = self._writer, None
        if writer:
            try:
                writer.write("summary", {**self.tally.to_json(), "complete": complete})
            finally:
                writer.close()


def _describe(runner: Runner) -> dict[str, Any]:
    settings = runner.settings
    return {
        "version": harness_version(),
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "kernel": settings.kernel or DEFAULT_KERNEL,
        "device": str(runner.host.machine.device),
        "rules_device": str(settings.mock) if settings.mock else None,
        "gates": sorted(runner.host.gates),
        "dry_run": settings.dry_run,
        "disable_rules": settings.disable_rules,
        "wrap": runner.wrapper and str(runner.wrapper),
    }
