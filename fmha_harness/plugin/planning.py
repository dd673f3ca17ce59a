"""Behind `plan`: pytest collects as it does for a run, and each decision goes to a listener."""

from __future__ import annotations

import gc
import io
import os
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from fmha_harness.devices.nvml import Machine
from fmha_harness.errors import HarnessError, SetupError
from fmha_harness.filters.decision import Decision, Question, RuleStep
from fmha_harness.filters.many_devices import MultiDeviceFilter
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.names import absolute
from fmha_harness.planning.scope import Scope
from fmha_harness.planning.survey import Listener, PlannedCase, Surveyed
from fmha_harness.plugin.collection import SweepFinder, is_kernel_test
from fmha_harness.plugin.execution import Execution
from fmha_harness.plugin.kernel_tests import case_parameter
from fmha_harness.plugin.options import AUDIT_ACCEPT, read_settings
from fmha_harness.plugin.targets import Targets
from fmha_harness.results.result import Result
from fmha_harness.running.runner import KernelName, Runner
from fmha_harness.running.sweep import Sweep

PLANNING = "fmha-planning"
_QUIET = ("-p", "fmha_harness.plugin", "-p", "no:cacheprovider", "--assert=plain", "--capture=no", "--tb=no")
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""A plan makes millions of small objects and hardly a cycle. Looking for those would take a tenth of it."""


def survey(scope: Scope, listener: Listener) -> Surveyed:
    planning = Planning(scope, listener)
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        code, complaints = planning.collect(scope.root, "-m", scope.marks, *scope.paths)
    finally:
        gc.set_threshold(*usual)
    if planning.errors:
        raise SetupError(planning.errors[0])
    if code == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise SetupError(f"no sweep or kernel test is selected in {scope.root}; check -m and the paths")
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        cause = " ".join(complaints.split()).removeprefix("ERROR: ")[-500:]
        raise SetupError(f"pytest can't collect the sweeps: {cause or 'run `pytest --dry-run` to see why'}")
    return Surveyed(planning.runner, list(dict.fromkeys(planning.notices)), planning.accepted)


def find_sweep(test: str, root: Path) -> Sweep | None:
    """The id may come from anybody's report, so only a test file within the project is imported."""
    file, _, name = test.partition("::")
    path = absolute(file.replace("\0", ""), root)
    if not (path.is_relative_to(root) and path.match("*test*.py") and os.path.isfile(path)):
        return None
    lookup = _Lookup()
    lookup.collect(root, str(path))
    return lookup.sweeps.get(name.partition("[")[0])


class _Inspection(SweepFinder):
    """A pytest session that launches nothing, and leaves no file."""

    __name__ = PLANNING

    def collect(self, root: Path, *args: str) -> tuple[int, str]:
        """pytest's exit code, and its complaints."""
        complaints, cwd = io.StringIO(), os.getcwd()
        os.chdir(root)
        try:
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(complaints):
                return pytest.main([*_QUIET, *args], plugins=[self]), complaints.getvalue()
        finally:
            os.chdir(cwd)

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # The project's `addopts` were written for real runs.
        vars(config.option).update(dist="no", tx=[], xmlpath=None, maxfail=0, collectonly=False, usepdb=False)


class _Lookup(_Inspection):
    def __init__(self) -> None:
        self.sweeps: dict[str, Sweep] = {}

    def items(self, collector: pytest.Collector, name: str, sweep: Sweep) -> Iterable[pytest.Item]:
        self.sweeps[f"{collector.nodeid}::{name}".partition("::")[2]] = sweep
        return ()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items.clear()


class WholeSweep(pytest.Item):
    """One item for all of a sweep's cases, which then stream past without being kept."""

    def __init__(self, *, sweep: Sweep, planning: Planning, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sweep = sweep
        self._planning = planning

    def runtest(self) -> None:
        self._planning.plan_sweep(self)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class Planning(_Inspection):
    runner: Runner
    _targets: Targets
    _item: pytest.Item

    def __init__(self, scope: Scope, listener: Listener) -> None:
        self._scope = scope
        self._listener = listener
        self._decided = False
        """Whether the current test has come to a decision."""
        self._starting: dict[KernelName, Future[Kernel]] = {}
        self.accepted: list[str] = []
        self.errors: list[str] = []
        self.notices: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        super().pytest_configure(config)
        scope, given = self._scope, read_settings(config)
        settings = replace(
            given,
            cwd=scope.cwd if scope.kernel else given.cwd,
            kernel=scope.kernel or given.kernel,
            waivers=scope.waivers or given.waivers,
            gates=scope.gates,
            dry_run=True,
            resume=(),
        )
        self.runner = Runner(settings, Machine())
        config.add_cleanup(self.runner.close)
        self.runner.listeners.append(self._hear)
        self.accepted = config.getini(AUDIT_ACCEPT)
        self._targets = Targets({label: self.runner.mocking(gpu) for label, gpu in scope.gpus.items()})
        config.pluginmanager.register(self._targets, "fmha-targets")
        config.pluginmanager.register(Execution(self._targets, lambda subject, body: None), "fmha-execution")

    def items(self, collector: pytest.Collector, name: str, sweep: Sweep) -> Iterable[pytest.Item]:
        return [WholeSweep.from_parent(collector, name=name, sweep=sweep, planning=self)]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if isinstance(item, WholeSweep) or is_kernel_test(item)]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """A Python kernel's worker takes seconds to tell its claims, in which other sweeps can be planned."""
        starter = ThreadPoolExecutor(1)
        session.config.add_cleanup(partial(starter.shutdown, cancel_futures=True))
        for item in session.items if self.runner.settings.kernel is None else ():
            name = item.sweep.exe_path if isinstance(item, WholeSweep) else None
            if isinstance(name, str) and name not in self._starting:
                self._starting[name] = starter.submit(self.runner.kernel, name)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(Result.of_uncollected(report.nodeid, report.longreprtext, "").message)
        elif report.skipped:
            self.notices.append(f"{report.nodeid} skipped itself, so its cases are not counted")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.errors.append(f"pytest failed with {excinfo.exconly()}; `pytest --dry-run` may show where")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._item, self._decided = item, False

    def plan_sweep(self, item: WholeSweep, stop: RuleStep | None = None) -> None:
        runner, gpus, sweep = self.runner, self._scope.gpus, item.nodeid
        starting, devices = self._starting.get(item.sweep.exe_path), list(gpus.values())
        kernel = starting.result() if starting else runner.kernel(item.sweep.exe_path)
        panels: dict[int, MultiDeviceFilter] = {}  # one for each variant, whose entries share a list of rules
        for name, given, rules in item.sweep.entries(
            disable_rules=runner.settings.disable_rules, runner=runner
        ):
            if (panel := panels.get(id(rules))) is None:
                questions = runner.questions(given, [] if stop else rules, kernel, devices)
                panel = panels[id(rules)] = MultiDeviceFilter(dict(zip(gpus, questions, strict=True)))
            case = runner.prepared(given)
            decisions = (
                [(tuple(gpus), Decision(case, devices[0], [stop], stop))] if stop else panel.decide(case)
            )
            for labels, decision in decisions:
                self._listener(PlannedCase(sweep, name, case, labels, decision, panel.questions))

    def _hear(self, question: Question, decision: Decision) -> None:
        self._decided = True
        sweep, _, parameters = self._item.nodeid.partition("[")
        gpu = self._targets.label(self._item)
        name = parameters[:-1].removesuffix(gpu).removesuffix("-") or question.case.id
        self._listener(PlannedCase(sweep, name, question.case, (gpu,), decision, {gpu: question}))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo and call.excinfo.value
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            if not self._decided:
                self._count_as_skipped(item, RuleStep("pytest.skip", "skip", error.msg or "no reason given"))
        elif error is not None:
            cause = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
            problem = (
                f"{item.nodeid.partition('[')[0]} failed in a dry run: {' '.join(cause.splitlines()[:1])}"
            )
            decided = self._decided and not isinstance(error, HarnessError)
            (self.notices if decided else self.errors).append(problem)
        return (yield)

    def _count_as_skipped(self, item: pytest.Item, stop: RuleStep) -> None:
        if isinstance(item, WholeSweep):
            self.plan_sweep(item, stop)
        elif (case := case_parameter(item)) is not None:
            runner = self._targets.runner(item)
            [question] = runner.questions(case, [], runner.kernel())
            self._hear(question, Decision(question.case, question.device, [stop], stop))
