"""What a planner gets to see of a project. The plugin makes the survey, so a plan sees what a run would."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fmha_harness.cases.args import Case
from fmha_harness.filters.decision import Decision, Question
from fmha_harness.planning.scope import Scope
from fmha_harness.running.runner import Runner


class PlannedCase(NamedTuple):
    """A case, and the GPUs for which its rules come to one decision."""

    sweep: str
    """The node id of the sweep or the test function."""
    name: str
    """What pytest puts in brackets after it."""
    case: Case
    """Before the rules' changes."""
    gpus: tuple[str, ...]
    decision: Decision
    questions: Mapping[str, Question]
    """By GPU. Cases share them, so ask `question`."""

    @property
    def test(self) -> str:
        return f"{self.sweep}[{self.name}]"

    def question(self, gpu: str) -> Question:
        return Question(self.case, *self.questions[gpu][1:])


class Surveyed(NamedTuple):
    runner: Runner
    notices: list[str]
    accepted: list[str]
    """The rules that the project excuses from the audit."""


Listener = Callable[[PlannedCase], None]
Survey = Callable[[Scope, Listener], Surveyed]
"""Shows the listener every decision in the scope."""
