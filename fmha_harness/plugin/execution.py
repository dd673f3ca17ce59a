"""The side of the plugin that runs tests: fixtures, and the mapping of outcomes to pytest's reports."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from fmha_harness.api.harness import RunningTest, default_compute_cap
from fmha_harness.errors import SetupError
from fmha_harness.filters.rule import RuleLike
from fmha_harness.plugin.collection import is_kernel_test
from fmha_harness.plugin.news import Announce
from fmha_harness.plugin.targets import Targets
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.wording import printable

_RESULTS = pytest.StashKey[list[Result]]()


class Execution:
    """Results travel to the controller as plain attributes of the report, which xdist carries."""

    def __init__(self, targets: Targets, announce: Announce) -> None:
        self._targets, self._announce = targets, announce
        self._runner = next(iter(targets.runners.values()))
        self._several_gpus = len(self._runner.host.machine.gpus) > 1

    @pytest.fixture
    def dryrun(self) -> bool:
        """Whether --dry-run was given."""
        return self._runner.settings.dry_run

    @pytest.fixture
    def disable_rules(self) -> bool:
        """Whether --disable-rules was given."""
        return self._runner.settings.disable_rules

    @pytest.fixture
    def gpu_compute_cap(self, request: pytest.FixtureRequest) -> int:
        """The capability of the GPU, or of --mock-gpu: 80 for 8.0, and 0 on a CPU."""
        return default_compute_cap(self._targets.runner(request.node))

    @pytest.fixture
    def mock_gpu_compute_cap(self) -> int:
        """A capability that no rule knows."""
        return 30

    @pytest.fixture
    def rules(self) -> list[RuleLike]:
        """No rules, for a test that is not parametrised with any."""
        return []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        alone = item.get_closest_marker("bench") is not None

        def report(line_type: str, fields: dict[str, Any]) -> None:
            self._announce(line_type, fields | {"test": item.nodeid})

        outer, is_debug = RunningTest.current, item.get_closest_marker("debug") is not None
        test = RunningTest(self._targets.runner(item), self._explain, report, alone, is_debug)
        RunningTest.current, item.stash[_RESULTS] = test, test.results
        try:
            return (yield)
        finally:
            RunningTest.current = outer

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that it sees what an xfail mark did
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        report.fmha_test = is_kernel_test(item)
        if call.when != "call":
            return report
        results = item.stash.get(_RESULTS, [])
        item.stash[_RESULTS] = []
        if call.excinfo and isinstance(call.excinfo.value, SetupError):
            report.fmha_setup_error = printable(str(call.excinfo.value))
            _fail(report, report.fmha_setup_error)
            item.session.shouldstop = "the kernel can't be launched"
        elif results:
            self._reconcile(report, results, item, raised=call.excinfo is not None)
            for result in results:
                if result.outcome.fails:
                    self._runner.saved.keep(result.kernel)
            report.fmha_results = [result.to_json() | {"test": item.nodeid} for result in results]
            if item.config.getoption("xmlpath", None):
                item.user_properties += [pair for result in results for pair in self._properties(result)]
        return report

    def _properties(self, result: Result) -> list[tuple[str, str]]:
        command = text.reproducer(result, self._runner.settings.cwd, several_gpus=self._several_gpus)
        reuse = [("fmha_reused", "resumed" if result.resumed else "true")] if result.reused else []
        return [
            ("fmha_outcome", result.outcome.value),
            ("fmha_reproduce", printable(command)),
            ("fmha_device", result.device),
            *reuse,
        ]

    def _reconcile(self, report: Any, results: list[Result], item: pytest.Item, *, raised: bool) -> None:
        """Makes pytest's verdict on a test and the outcomes of its cases agree."""
        last = results[-1]
        if raised:
            if hasattr(report, "wasxfail") and last.outcome is Outcome.MISMATCH:
                results[-1] = replace(last, outcome=Outcome.XFAILED, message=report.wasxfail or last.message)
            elif hasattr(report, "wasxfail") and last.outcome.fails:
                _fail(report, f"{self._explain(last)}\nOnly a mismatch satisfies pytest.mark.xfail.")
            return
        unproven = next((r for r in results if r.outcome is not Outcome.PASSED and not r.outcome.fails), None)
        if unproven is None:
            if report.failed:  # it passed under a strict xfail mark
                results[-1] = replace(last, outcome=Outcome.XPASSED, message=str(report.longrepr))
            return
        report.outcome = "skipped"
        vars(report).pop("wasxfail", None)
        reason = printable(unproven.message) or "not launched"
        if unproven.outcome is Outcome.XFAILED:
            report.wasxfail = reason
        elif unproven.outcome is not Outcome.SKIPPED:
            report.fmha_status, reason = unproven.outcome.value, f"{unproven.outcome}: {reason}"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, reason)

    def _explain(self, result: Result) -> str:
        return text.failure(result, self._runner.settings.cwd, several_gpus=self._several_gpus)


def _fail(report: Any, message: str) -> None:
    vars(report).pop("wasxfail", None)
    report.outcome, report.longrepr = "failed", message
