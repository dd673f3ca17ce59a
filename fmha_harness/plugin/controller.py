"""The side of the plugin that sees every result: header, report, closing table and exit status."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from fmha_harness.errors import SetupError
from fmha_harness.kernels.resolve import DEFAULT_KERNEL
from fmha_harness.plugin.options import project_min_executed
from fmha_harness.plugin.workers import Workers, has_remote_workers
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.results.tally import Tally
from fmha_harness.running.probing import Prober, Skipped
from fmha_harness.running.recorder import Recorder
from fmha_harness.running.runner import Runner
from fmha_harness.wording import printable

_LETTERS = {Outcome.DRY_RUN.value: "d", Outcome.MOCKED.value: "m", Outcome.UNVERIFIED.value: "u"}


class Controller:
    def __init__(self, config: pytest.Config, runner: Runner) -> None:
        self._config = config
        self._runner = runner
        self._projects_least = project_min_executed(config)
        self._lists_only = any(
            config.getoption(name, False) for name in ("collectonly", "setuponly", "setupplan")
        )
        self._remote = has_remote_workers(config)
        report = None if self._lists_only else runner.settings.report
        try:
            self._kernel = self._describe_kernel()
        except KeyboardInterrupt:  # pytest has no session to finish yet
            Recorder(runner, report).close(complete=False)
            print(text.STOPPED_AT_THE_START, flush=True)
            raise
        self._prober = self._make_prober()
        self._recorder = Recorder(runner, report)
        self._lock = threading.RLock()
        self._decisive = Tally()
        """Without the cases of `check_kernel`, whose caller decides what they mean."""
        self._checks: dict[str | None, bool] = {}
        """The tests that have called it, and whether one of its cases failed."""
        self._interrupted = False
        self._workers = Workers(config, runner, self.hear)
        config.pluginmanager.register(self._workers, "fmha-workers")
        self._shard: dict[str, Any] | None = None
        self._shard_recorded = False
        self._session: pytest.Session | None = None
        self._commands: list[str] = []
        self._saw_kernel_test = False
        self._stopped = False
        self._errors: list[str] = []

    def _make_prober(self) -> Prober | None:
        size = self._runner.settings.probe_skips
        if size and self._runner.settings.dry_run:
            raise SetupError("--fmha-probe-skips launches cases, and --dry-run launches nothing; drop one")
        if size and self._remote:
            raise SetupError(
                "--fmha-probe-skips launches on this machine; run it on one of the workers' machines"
            )
        return Prober(self._runner, size) if size and not self._lists_only else None

    def _describe_kernel(self) -> str:
        if self._remote:
            return f"{self._runner.settings.kernel or DEFAULT_KERNEL} (on the workers' machines)"
        if self._runner.wrapper and not (self._lists_only or self._runner.settings.dry_run):
            self._runner.wrapper.require_program()
        try:
            return self._runner.kernel().describe()
        except SetupError:
            if self._runner.settings.kernel is not None and not self._lists_only:
                raise
            named = self._runner.settings.kernel
            return f"{named} (not there)" if named else f"each test's own ({DEFAULT_KERNEL} is not there)"

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    def hear(self, subject: str, body: Any) -> None:
        """News from whoever runs the tests. Under xdist it comes in other threads."""
        if subject == "shard":
            self._shard = body
        elif subject == "case":
            with self._recording():
                self._add(result := Result.from_json(body))
                self._checks[result.test] = self._checks.get(result.test) or result.outcome.fails
        elif subject in ("shrunk", "finding"):
            with self._recording():
                self._recorder.note(subject, body)
        elif self._prober:
            self._prober.add(Skipped(*body))

    def pytest_report_header(self) -> list[str]:
        runner, settings = self._runner, self._runner.settings
        resumed = f"{len(runner.earlier)} passed launches in {', '.join(map(str, settings.resume))}"
        extras = {
            "waivers": len(runner.waivers),
            "shard": settings.shard,
            "wrapper": runner.wrapper,
            "resume": settings.resume and resumed,
        }
        device = "see the summary, for remote workers" if self._remote else runner.describe_device()
        modes = (", dry run" if settings.dry_run else "") + (
            ", rules disabled" if settings.disable_rules else ""
        )
        return [
            f"fmha device: {device}",
            f"fmha kernel: {printable(self._kernel)}{modes}",
            f"fmha build gates: {' '.join(sorted(self._runner.host.gates)) or 'none set'}",
            *(f"fmha {name}: {value}" for name, value in extras.items() if value),
        ]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            with self._recording():
                self._recorder.add_uncollected(report.nodeid, report.longreprtext)

    def pytest_runtest_logstart(self) -> None:
        with self._recording():
            self._recorder.begin()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        self._saw_kernel_test |= getattr(report, "fmha_test", False)
        if hasattr(report, "fmha_setup_error"):
            if self._stopped:  # other workers met it before they heard of the stop
                report.outcome, report.longrepr = "skipped", (report.location[0], 0, "the run was stopped")
            self._stop("the kernel can't be launched")
        if report.passed and report.when != "call":
            return
        results = [Result.from_json(line) for line in vars(report).pop("fmha_results", ())]
        with self._recording():
            for result in results:
                self._add(result)
                self._decisive.add(result)
            untold = not results or (report.failed and not any(r.outcome.fails for r in results))
            failed_check = report.failed and self._checks.get(report.nodeid) is False  # as for too few passes
            if untold and (results or self._shard or failed_check or getattr(report, "fmha_test", False)):
                self._recorder.note("test", {"test": report.nodeid, "status": report.outcome})

    def _add(self, result: Result) -> None:
        if result.outcome is Outcome.DRY_RUN:
            self._commands.append(text.command_line(result.argv, self._runner.settings.cwd))
        self._recorder.add(result)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        with self._lock:
            try:
                if self._shard and not self._shard_recorded:
                    self._shard_recorded = True
                    self._recorder.note("shard", self._shard)
            except SetupError as error:
                self._give_up(error)
            try:
                yield
            except SetupError as error:
                self._give_up(error)

    def _give_up(self, error: SetupError) -> None:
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
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._shard and self._shard["total"]:
            exitstatus = session.exitstatus = pytest.ExitCode.OK  # there are more shards than tests
        self._interrupted = exitstatus == pytest.ExitCode.INTERRUPTED and not session.shouldfail
        ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        complete = ended and not (session.shouldfail or session.shouldstop)
        if complete:
            with self._recording():
                for result in self._workers.abandoned():
                    complete = False
                    self._recorder.add(result)
                for rule, result in self._prober.probe() if self._prober and complete else ():
                    self._recorder.note("probe", {"skipped_by": rule, **result.to_json()})
        try:
            with self._lock:
                self._recorder.close(complete=complete)
        except SetupError as error:
            self._give_up(error)
        if complete and not self._lists_only and (shortfall := self._shortfall()):
            self._errors.append(shortfall)
        # A failure that a test caught and swallowed still fails the run.
        if exitstatus == pytest.ExitCode.OK and (self._errors or self._decisive.failed):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _shortfall(self) -> str | None:
        """Why the run proves too little. A minimum that the user gave holds even for picked tests."""
        settings, tally = self._runner.settings, self._recorder.tally
        if settings.min_passed and (few := tally.too_few_passed(settings.min_passed, "--fmha-min-passed")):
            return few
        picked = (
            self._config.option.keyword
            or settings.shard
            or any("::" in str(arg) for arg in self._config.args)
        )
        least = settings.min_executed
        if least is None and not picked and (self._saw_kernel_test or self._decisive.outcomes):
            # A project that sets no minimum may skip everything, but may not launch and verify nothing.
            least = min(tally.executed, 1) if self._projects_least is None else self._projects_least
        if not least or settings.dry_run:
            return None
        may_pass_none = picked or settings.min_passed == 0
        return None if may_pass_none and tally.executed >= least else tally.shortfall(least)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._commands:
            terminalreporter.section("fmha commands (not launched)")
            terminalreporter.write_line(printable("\n".join(self._commands)))
        if self._recorder.tally.outcomes:
            terminalreporter.section("fmha")
            terminalreporter.write_line("\n".join(text.summary(self._recorder.tally)))
        elif notes := text.notes(self._recorder.tally):
            terminalreporter.write_line("\n".join(notes))
        if machine := self._workers.remote_machine():
            terminalreporter.write_line(f"the workers' machines have {machine}")
        if self._prober:
            terminalreporter.section("fmha probes of skipped cases")
            terminalreporter.write_line("\n".join(self._prober.summary()))
        for error in self._errors:
            terminalreporter.write_line(f"FAILED: {printable(error)}", red=True, bold=True)
        if self._interrupted and not self._lists_only:
            verdict = f"INCOMPLETE: {self._recorder.tally.counts()}; the run was stopped before its end"
            terminalreporter.write_line(verdict, red=True, bold=True)
