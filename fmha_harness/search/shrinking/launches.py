"""Shrinks a failure on a real kernel: under its rules, and only towards the same kind of failure."""

from __future__ import annotations

import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.filters.decision import Decision
from fmha_harness.filters.rule import RuleLike
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.stock import checker
from fmha_harness.kernels.warm import WarmKernel
from fmha_harness.results import text
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner
from fmha_harness.search.shrinking.search import shrink
from fmha_harness.search.shrinking.signature import signature
from fmha_harness.wording import counted

_NVIDIAS_REPORT = re.compile(r"^v1=\d il=|Arch\.\(sm\)", re.MULTILINE)


@dataclass(frozen=True)
class Smallest:
    case: Case
    result: Result
    launches: int
    finished: bool

    def describe(self, cwd: Path) -> str:
        end = "" if self.finished else ", when the limit was reached; a smaller case may exist"
        launches = counted(self.launches, "launch")
        return f"smallest failing case after {launches}{end}\n{text.failure(self.result, cwd)}"


class Shrinker:
    def __init__(self, runner: Runner, kernel: Kernel, rules: RuleLike = ()) -> None:
        self._runner, self._kernel, self._rules = runner, kernel, rules
        self._warm = kernel if isinstance(kernel, WarmKernel) else None

    def decide(self, case: Case) -> Decision:
        return self._runner.decide(case, self._rules, self._kernel)

    def launch(self, decision: Decision) -> Result:
        """The outcome as the kernel gave it: an expected failure can be shrunk too."""
        decision.xfails = []
        with self._warm.undiagnosed() if self._warm else nullcontext():
            return self._runner.carry_out(decision, self._kernel)

    def shrink(self, case: Case, failure: Result, *, budget: int, seconds: float, spent: int = 0) -> Smallest:
        """`failure` is the result of `case`. Of the `budget`, `spent` launches have gone into getting it."""
        sought, known = signature(failure.outcome, failure.message, failure.output), self.decide(case)
        excused = {name for name, _ in known.xfails}
        best = (known.case, failure)
        is_bound, cap = self._has_nvidias_checker(known, failure), known.device.compute_cap
        is_listed = self._kernel.holds(known.case, cap)
        launched: set[Case] = set()

        def fails(candidate: Case) -> bool | None:
            nonlocal best
            asked: Case | None = candidate
            if is_bound and isinstance(candidate, FmhaArgs):
                asked = checker.answerable(candidate)
            if asked is None:
                return None
            decision = self.decide(asked)
            # Under another XFail lies a fault that is known already, and not this one.
            if decision.stop or decision.stand_in or any(n not in excused for n, _ in decision.xfails):
                return None
            if is_listed and not self._kernel.holds(decision.case, cap):
                return None
            # A rule, or the checker's rounding of s, has undone the change.
            if decision.case == best[0] or decision.case in launched:
                return None
            launched.add(decision.case)
            result = self.launch(decision)
            if same := signature(result.outcome, result.message, result.output) == sought:
                best = (decision.case, result)
            return same

        # A failure that needs earlier calls has them only in its reproducer.
        if earlier := tuple(call for flag, call in pairwise(failure.argv) if flag == "-x-after"):
            case = case.as_fmha()._replace(after=earlier)
        shrunk = shrink(case, fails, budget=budget - spent, seconds=seconds)
        smallest, result = best
        # Under a wrapper, the launch is `fmha-harness run`, which has printed its own.
        if result.outcome is Outcome.MISMATCH and not (result.diagnosis or self._runner.wrapper):
            result = replace(result, diagnosis=self._warm.diagnose(smallest) if self._warm else None)
        return Smallest(smallest, result, shrunk.launches + spent, shrunk.finished)

    def _has_nvidias_checker(self, known: Decision, failure: Result) -> bool:
        """A port may speak NVIDIA's flags and check any length, in which case its -s can shrink freely."""
        if not self._kernel.nvidia:
            return False
        if failure.outcome is Outcome.MISMATCH and known.case.as_fmha().seq_len not in checker.LENGTHS:
            return False  # NVIDIA's would have aborted
        is_named = "fmha.exe" in self._kernel.names
        return known.device.is_gpu or is_named or bool(_NVIDIAS_REPORT.search(failure.output))
