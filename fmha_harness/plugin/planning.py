"""The plugin behind `plan`: pytest collects as it does for a run, and each decision goes to a visitor."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from fmha_harness.cases.args import Case
from fmha_harness.devices.nvml import Machine
from fmha_harness.errors import HarnessError
from fmha_harness.filters.decision import Decision, Question, Step, decide_each
from fmha_harness.plugin.collection import is_kernel_test
from fmha_harness.plugin.execution import Execution
from fmha_harness.plugin.kernel_tests import case_parameter
from fmha_harness.plugin.options import AUDIT_ACCEPT, read_settings
from fmha_harness.plugin.targets import Targets
from fmha_harness.running.runner import Runner
from fmha_harness.running.sweep import Sweep
from fmha_harness.tools.planning.scope import Scope, Visit, Visitor

PLANNING = "fmha-planning"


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


class Planning:
    __name__ = PLANNING
    runner: Runner
    _targets: Targets
    _item: pytest.Item

    def __init__(self, scope: Scope, visitor: Visitor) -> None:
        self._scope = scope
        self._visitor = visitor
        self._visits = 0
        """Of the current test."""
        self.accepted: list[str] = []
        self.errors: list[str] = []
        self.notices: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        # The project's `addopts` were written for real runs.
        vars(config.option).update(dist="no", tx=[], xmlpath=None, maxfail=0, collectonly=False, usepdb=False)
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
        config.pluginmanager.register(Execution(self._targets), "fmha-execution")

    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: object) -> WholeSweep | None:
        if not isinstance(obj, Sweep) or not collector.funcnamefilter(name):
            return None
        item = WholeSweep.from_parent(collector, name=name, sweep=obj, planning=self)
        for mark in obj.mark_names:
            item.add_marker(mark)
        return item

    def pytest_make_parametrize_id(self, val: object) -> str | None:
        return val.id if isinstance(val, Case) else None

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if isinstance(item, WholeSweep) or is_kernel_test(item)]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            lines = report.longreprtext.splitlines()
            cause = [line[1:].strip() for line in lines if line.startswith("E ")] or lines
            self.errors.append(f"{report.nodeid} can't be collected: {cause[-1]}")
        elif report.skipped:
            self.notices.append(f"{report.nodeid} skipped itself, so its cases are not counted")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.errors.append(f"pytest failed with {excinfo.exconly()}; `pytest --dry-run` may show where")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        self._item, self._visits = item, 0

    def plan_sweep(self, item: WholeSweep, stop: Step | None = None) -> None:
        kernel, gpus = self.runner.kernel(item.sweep.exe_path), self._scope.gpus
        sweep, devices = item.nodeid, list(gpus.values())
        for name, case, rules in item.sweep.entries(
            disable_rules=self.runner.settings.disable_rules, runner=self.runner
        ):
            questions = self.runner.questions(case, [] if stop else rules, kernel, devices)
            decisions = [_stopped(each, stop) for each in questions] if stop else decide_each(questions)
            for gpu, question, decision in zip(gpus, questions, decisions, strict=True):
                self._visitor(Visit(sweep, name, gpu, question, decision))

    def _hear(self, question: Question, decision: Decision) -> None:
        self._visits += 1
        sweep, _, parameters = self._item.nodeid.partition("[")
        gpu = self._targets.label(self._item)
        name = parameters[:-1].removesuffix(gpu).removesuffix("-") or question.case.id
        self._visitor(Visit(sweep, name, gpu, question, decision))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo and call.excinfo.value
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception):
            if not self._visits:
                self._count_as_skipped(item, Step("pytest.skip", "skip", error.msg or "no reason given"))
        elif error is not None:
            cause = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
            problem = (
                f"{item.nodeid.partition('[')[0]} failed in a dry run: {' '.join(cause.splitlines()[:1])}"
            )
            decided = self._visits and not isinstance(error, HarnessError)
            (self.notices if decided else self.errors).append(problem)
        return (yield)

    def _count_as_skipped(self, item: pytest.Item, stop: Step) -> None:
        if isinstance(item, WholeSweep):
            self.plan_sweep(item, stop)
        elif (case := case_parameter(item)) is not None:
            runner = self._targets.runner(item)
            [question] = runner.questions(case, [], runner.kernel())
            self._hear(question, _stopped(question, stop))


def _stopped(question: Question, stop: Step) -> Decision:
    return Decision(question.case, question.device, [stop], stop)
