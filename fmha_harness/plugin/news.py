"""What the process that runs tests tells the controller, besides pytest's own reports."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from fmha_harness.filters.decision import Decision, Question
from fmha_harness.plugin.collection import case_of, is_kernel_test
from fmha_harness.running.runner import Runner

Announce = Callable[[str, Any], None]
"""Takes a subject and plain data."""


class WorkerNews:
    """An xdist controller collects nothing, so it needs this to account for the tests of a lost worker."""

    def __init__(self, runner: Runner, announce: Announce) -> None:
        self._runner = runner
        self._announce = announce
        self._test = ""
        runner.listeners.append(self._before_launch)

    @pytest.hookimpl(tryfirst=True)  # ahead of xdist's own news of the collection
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        host = self._runner.host
        gpus = ", ".join(map(str, host.machine.models().values())) or "no GPU"
        self._announce("machine", f"{gpus}; build gates: {' '.join(sorted(host.gates)) or 'none set'}")
        cases = ((item.nodeid, case_of(item)) for item in session.items if is_kernel_test(item))
        self._announce("cases", {test: case.id if case else None for test, case in cases})

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid

    def _before_launch(self, question: Question, decision: Decision) -> None:
        case, kernel = decision.case, question.context["kernel"]
        if not decision.stop and not kernel.dry_run:
            fields = {"id": case.id, "kernel": kernel.name, "device": str(kernel.hardware(case))}
            self._announce(
                "launch", {"test": self._test, "argv": self._runner.command(case, kernel), **fields}
            )
