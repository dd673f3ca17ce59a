"""Shrinks a failure on a real kernel: under its rules, and only towards the same kind of failure."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.filters.decision import Decision
from fmha_harness.filters.rule import RuleLike
from fmha_harness.kernels.history import as_intermittent
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.kernels.stock import checker
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner
from fmha_harness.shrink.reason import Failure, Reason
from fmha_harness.shrink.search import halve, shrink
from fmha_harness.wording import counted

_NVIDIAS_REPORT = re.compile(r"^v1=\d il=|Arch\.\(sm\)", re.MULTILINE)
_REPEATS = 8
"""The smallest case must fail so many more times, or it may have failed by luck."""
_REPEAT_SECONDS = 30.0


@dataclass(frozen=True)
class Smallest:
    case: Case
    result: Result
    launches: int
    finished: bool

    def describe(self, cwd: Path) -> str:
        if self.result.intermittent:
            return f"not shrunk, since a smaller case would fail by luck\n{text.failure(self.result, cwd)}"
        end = "" if self.finished else ", when the limit was reached; a smaller case may exist"
        launches = counted(self.launches, "launch")
        return f"smallest failing case after {launches}{end}\n{text.failure(self.result, cwd)}"


def _affordable_repeats(failure: Result) -> int:
    if failure.outcome is Outcome.TIMEOUT:
        return 1
    return max(2, int(_REPEAT_SECONDS / max(failure.seconds, 1)))


def intermittent(failure: Result) -> Result:
    message = as_intermittent(failure.message)
    return replace(failure, message=message, intermittent=True, hint=None, diagnosis=None)


class Shrinker:
    def __init__(self, runner: Runner, kernel: Kernel, rules: RuleLike = ()) -> None:
        self._runner, self._kernel, self._rules = runner, kernel, rules
        self._warm = kernel if isinstance(kernel, WarmKernel) else None

    def decide(self, case: Case) -> Decision:
        return self._runner.decide(case, self._rules, self._kernel)

    def launch(self, decision: Decision, *, explained: bool = False) -> Result:
        """The outcome as the kernel gave it: an expected failure can be shrunk too."""
        decision.xfails = []
        with self._warm.undiagnosed() if self._warm and not explained else nullcontext():
            return self._runner.carry_out(decision, self._kernel)

    def try_alone(self, case: Case) -> Result | None:
        """A launch that is no part of a search. None if a rule skips, mocks or excuses the case."""
        decision = self.decide(case)
        if decision.stop or decision.stand_in or decision.xfails:
            return None
        with self._runner.without_reuse():  # or a case of the search would get this result, with no diagnosis
            result = self.launch(decision)
        return result if result.executed else None

    def shrink(self, case: Case, failure: Result, *, budget: int, seconds: float, spent: int = 0) -> Smallest:
        """`failure` is the result of `case`. Of the `budget`, `spent` launches have gone into getting it."""
        known, deadline = self.decide(case), time.monotonic() + seconds
        if failure.intermittent:
            return Smallest(known.case, failure, spent, finished=True)
        # A failure that needs earlier calls has them only in its reproducer.
        if earlier := tuple(call for flag, call in pairwise(failure.argv) if flag == "-x-after"):
            case = case.as_fmha()._replace(after=earlier)
        first = Failure(self.decide(case).case, failure)
        # Under a wrapper, the launch is `fmha-harness run`, which has printed its own diagnosis.
        reason = Reason(first, None if self._runner.wrapper else self._warm)

        def launch(decision: Decision) -> Result:
            """A binary's hint is about NVIDIA's checker, and that binds the search wherever it applies."""
            result = self.launch(decision)
            return result if self._warm or failure.hint else replace(result, hint=None)

        trials = _Trials(first, reason, self._admission(known, failure), launch)
        repeats = min(_REPEATS, (budget - spent) // 4)
        finished = trials.search(case, budget - spent - repeats, deadline)
        smallest = next(found for found in reversed(trials.taken) if reason.is_shown_by(found.case))
        launches = spent + trials.launches
        with self._runner.without_reuse():
            for found in [smallest] if smallest is first else [smallest, first]:
                most = min(repeats, budget - launches, _affordable_repeats(found.result))
                failed = self._failures_in_a_row(found.case, most)
                launches += min(failed + 1, most)
                if failed == most:
                    result = reason.explained(found)
                    break
            else:
                result = intermittent(failure)
        if self._warm and reason.met_other_hint:
            self._warm.forget_hints()
        return Smallest(found.case, result, launches, finished)

    def _failures_in_a_row(self, case: Case, most: int) -> int:
        launches = (self.launch(Decision(case, self._runner.device(self._kernel, case))) for _ in range(most))
        return sum(1 for _ in takewhile(lambda result: result.outcome.fails, launches))

    def _admission(self, known: Decision, failure: Result) -> Callable[[Case], Decision | None]:
        """Which smaller cases may be launched, and as what."""
        excused = {name for name, _ in known.xfails}
        is_bound, cap = self._has_nvidias_checker(known, failure), known.device.compute_cap
        is_listed = self._kernel.holds(known.case, cap)

        def admit(case: Case) -> Decision | None:
            asked = checker.answerable(case) if is_bound and isinstance(case, FmhaArgs) else case
            if asked is None:
                return None
            decision = self.decide(asked)
            # Under another XFail lies a fault that is known already, and not this one.
            if decision.stop or decision.stand_in or any(n not in excused for n, _ in decision.xfails):
                return None
            return None if is_listed and not self._kernel.holds(decision.case, cap) else decision

        return admit

    def _has_nvidias_checker(self, known: Decision, failure: Result) -> bool:
        """A port may speak NVIDIA's flags and check any length, in which case its -s can shrink freely."""
        if not self._kernel.nvidia:
            return False
        if failure.outcome is Outcome.MISMATCH and known.case.as_fmha().seq_len not in checker.LENGTHS:
            return False  # NVIDIA's would have aborted
        is_named = "fmha.exe" in self._kernel.names
        return known.device.is_gpu or is_named or bool(_NVIDIAS_REPORT.search(failure.output))


class _Trials:
    """The launches of one shrink. No case is launched twice."""

    def __init__(
        self,
        first: Failure,
        reason: Reason,
        admit: Callable[[Case], Decision | None],
        launch: Callable[[Decision], Result],
    ) -> None:
        self.taken, self.launches = [first], 0
        """Each failure is smaller than the one before it."""
        self._reason, self._admit, self._launch = reason, admit, launch
        self._settled = {first.case}
        self._doubted: dict[Case, Result] = {}
        """Failures that may have another reason. One may yet be reached by smaller steps."""

    def search(self, case: Case, budget: int, deadline: float) -> bool:
        """Returns whether it came to its end."""

        def left() -> dict[str, Any]:
            return {"budget": budget - self.launches, "seconds": deadline - time.monotonic()}

        case = halve(case, self._fails, self._reason.is_cheap_to_name, **left()).case
        while True:
            shrunk = shrink(case, self._fails, **left())
            if not (shrunk.finished and self._doubted) or shrunk.case == case or self._reason.cause:
                return shrunk.finished
            case = shrunk.case

    def _fails(self, candidate: Case) -> bool | None:
        decision = self._admit(candidate)
        # A rule, or the checker's rounding of s, may have undone the change.
        if decision is None or decision.case in self._settled:
            return None
        if (result := self._doubted.pop(decision.case, None)) is None:
            result = self._launch(decision)
            self.launches += 1
        found = Failure(decision.case, result)
        looks_alike = self._reason.looks_alike(result)
        if looks_alike and not self._reason.holds(found, self.taken[-1]):
            self._doubted[found.case] = result
            return False
        self._settled.add(found.case)
        if looks_alike:
            self.taken.append(found)
        return looks_alike
