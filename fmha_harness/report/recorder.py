"""Where a run's results go: into its tally, and into its report if it has one."""

from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fmha_harness.launch.resolve import DEFAULT_KERNEL
from fmha_harness.report.result import Result
from fmha_harness.report.tally import Tally
from fmha_harness.report.writer import ReportWriter
from fmha_harness.runner import Runner


def harness_version() -> str:
    try:
        return version("fmha-harness")
    except PackageNotFoundError:
        return "unknown"


class Recorder:
    def __init__(self, runner: Runner, report: Path | None) -> None:
        self.tally = Tally()
        self._writer = ReportWriter(report) if report else None
        if self._writer:
            settings = runner.settings
            self._writer.write(
                "run",
                {
                    "version": harness_version(),
                    "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                    "kernel": settings.kernel or DEFAULT_KERNEL,
                    "device": str(runner.host.machine.device),
                    "rules_device": str(settings.mock) if settings.mock else None,
                    "gates": sorted(runner.host.gates),
                    "dry_run": settings.dry_run,
                    "disable_rules": settings.disable_rules,
                },
            )

    def add(self, result: Result) -> None:
        self.tally.add(result)
        if self._writer:
            self._writer.write("case", result.to_json())

    def close(self, *, complete: bool) -> None:
        """`complete` is false for a run that was stopped before its last case."""
        writer, self._writer = self._writer, None
        if writer:
            try:
                writer.write("summary", {**self.tally.to_json(), "complete": complete})
            finally:
                writer.close()
