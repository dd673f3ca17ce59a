"""The side of the plugin that sees every result: header, report, closing table and exit status."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from fmha_harness.errors import SetupError
from fmha_harness.launch.resolve import DEFAULT_KERNEL
from fmha_harness.outcome import Outcome
from fmha_harness.plugin.options import read_min_executed
from fmha_harness.report import text
from fmha_harness.report.recorder import Recorder
from fmha_harness.report.result import Result
from fmha_harness.runner import Runner

_LETTERS = {Outcome.DRY_RUN.value: "d", Outcome.MOCKED.value: "m", Outcome.UNVERIFIED.value: "u"}


class Controller:
    def __init__(self, config: pytest.Config, runner: Runner) -> None:
        self._config = config
        self._runner = runner
        self._least = read_min_executed(config)
        self._lists_only = any(
            config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan")
        )
        self._kernel = self._describe_kernel()
        report = None if self._lists_only else config.option.fmha_report
        self._recorder = Recorder(runner, runner.settings.cwd / Path(report).expanduser() if report else None)
        self._session: pytest.Session | None = None
        self._commands: list[str] = []
        self._saw_kernel_test = False
        self._stopped = False
        self._errors: list[str] = []

    def _describe_kernel(self) -> str:
        try:
            return self._runner.kernel().describe()
        except SetupError:
            if self._runner.settings.kernel is not None and not self._lists_only:
                raise
            return f"{self._runner.settings.kernel or DEFAULT_KERNEL} (not there)"  # tests may name another

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["fmha_machine"] = self._runner.host.machine.to_wire()
        self._runner.close()  # the workers launch; we only had to describe the kernel

    def pytest_report_header(self) -> list[str]:
        settings = self._runner.settings
        modes = ", dry run" * settings.dry_run + ", rules disabled" * settings.disable_rules
        return [
            f"fmha device: {text.device_header(self._runner)}",
            f"fmha kernel: {self._kernel}{modes}",
            f"fmha build gates: {' '.join(sorted(self._runner.host.gates)) or 'none set'}",
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        self._saw_kernel_test |= getattr(report, "fmha_test", False)
        if hasattr(report, "fmha_setup_error"):
            if self._stopped:  # other workers met it before they heard of the stop
                report.outcome, report.longrepr = "skipped", (report.location[0], 0, "the run was stopped")
            self._stop("the kernel can't be launched")
        for line in vars(report).pop("fmha_results", ()):
            result = Result.from_json(line)
            if result.outcome is Outcome.DRY_RUN:
                self._commands.append(text.command_line(result.argv, self._runner.settings.cwd))
            try:
                self._recorder.add(result)
            except SetupError as error:
                self._errors[:] = [str(error)]
                self._stop("the report can't be written")

    def _stop(self, reason: str) -> None:
        self._stopped = True
        for loop in (self._session, self._config.pluginmanager.get_plugin("dsession")):
            if loop is not None:
                loop.shouldstop = reason

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        status = getattr(report, "fmha_status", None)
        return None if status is None else (status, _LETTERS[status], (status.upper(), {"yellow": True}))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        complete = ended and not (session.shouldfail or session.shouldstop)
        try:
            self._recorder.close(complete=complete)
        except SetupError as error:
            self._errors[:] = [str(error)]
        if complete and not self._is_exempt() and (shortfall := self._recorder.tally.shortfall(self._least)):
            self._errors.append(shortfall)
        # A failure that a test caught and swallowed still fails the run.
        if exitstatus == pytest.ExitCode.OK and (self._errors or self._recorder.tally.failed):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _is_exempt(self) -> bool:
        """Whether the run may execute few cases: the user chose them, or chose no kernel test at all."""
        option, outcomes = self._config.option, self._recorder.tally.outcomes
        chosen = option.keyword or any("::" in str(arg) for arg in self._config.args)
        no_kernel_test = not (self._saw_kernel_test or outcomes) and option.fmha_min_executed is None
        return bool(chosen or no_kernel_test or self._lists_only or option.dryrun)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._commands:
            terminalreporter.section("fmha commands (not launched)")
            terminalreporter.write_line("\n".join(self._commands))
        if self._recorder.tally.outcomes:
            terminalreporter.section("fmha")
            terminalreporter.write_line("\n".join(text.summary(self._recorder.tally)))
        for error in self._errors:
            terminalreporter.write_line(f"FAILED: {error}", red=True, bold=True)
