"""Sorts a run's failures into distinct faults, and looks behind each fault for the next.

A failure that no known fault explains is shrunk, and the traits that it needs are found. Any other failure with
those traits is then launched without one of them. If it passes, it was that fault's. If it still fails, it is a
new failure, which the first fault had hidden.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.filters.rule import Rule
from fmha_harness.findings.conditions import Experiments
from fmha_harness.findings.faults import DistinctFault, Failed, named_cause, sort_of
from fmha_harness.findings.traits import Kind, Trait
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.results.finding import Finding
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner
from fmha_harness.shrink.launches import Shrinker, Smallest
from fmha_harness.shrink.search import DEFAULT_BUDGET

RunCases = Callable[[list[FmhaArgs]], Mapping[FmhaArgs, Result]]
"""Runs them as cases of the search. It leaves out those that it did not come to."""

_SHRINK_SECONDS, _ALL_SECONDS = 60.0, 600.0
_MOST_STUDIES, _MOST_SECOND_LOOKS, _MOST_CHANGES = 24, 3, 5
_NOT_STUDIED = (Outcome.TIMEOUT, Outcome.XPASSED, Outcome.OOM)
"""Each try would wait out the timeout, pass by right, or need a new worker."""
_TRUSTED_SHARE = 0.6
"""If fewer of the cases with a fault's traits fail, the traits don't tell its failures from another's."""


@dataclass(eq=False)
class _Open:
    """A failure that no fault has explained yet."""

    failed: Failed
    earlier: tuple[tuple[Failed, DistinctFault], ...] = ()
    """The failures from which it was made, each by taking away a trait of that fault."""
    was_studied: bool = False


class Investigation:
    def __init__(
        self, runner: Runner, kernel: Kernel, rules: Sequence[Rule], run: RunCases | None, *, shrinks: bool
    ) -> None:
        """Without `run`, failures are sorted by their traits alone, and nothing is looked for behind them."""
        self._runner, self._kernel, self._rules, self._run, self._shrinks = (
            runner,
            kernel,
            rules,
            run,
            shrinks,
        )
        self.faults: list[DistinctFault] = []
        self.shrunk: list[tuple[Result, Smallest]] = []
        self._results: dict[FmhaArgs, Result] = {}
        self._open: list[_Open] = []
        self._studies, self._seconds, self._deadline = 0, _ALL_SECONDS, math.inf
        self._turn = 0

    def note(self, case: FmhaArgs, result: Result) -> None:
        """Of the search's own cases."""
        if case not in self._results and result.outcome.fails:
            self._open.append(_Open(Failed(case, result)))
        self._results.setdefault(case, result)

    def settle(self, deadline: float = math.inf) -> None:
        """Afterwards every failure so far is in a fault. Past the `deadline`, that takes no more launches."""
        started = time.monotonic()
        self._deadline = min(deadline, started + self._seconds)
        while self._open:
            self._explain_open()
            if self._open:
                self._study(min(self._open, key=_promise))
            elif not self._look_again():
                break
        self._seconds -= time.monotonic() - started

    def findings(self) -> list[Finding]:
        """It launches nothing, so it can follow a Ctrl-C."""
        self._deadline = -math.inf
        while self._open:
            self._file_unstudied(self._open[0])
        passed = [case for case, result in self._results.items() if result.outcome is Outcome.PASSED]
        has_limits = any(result.limit for result in self._results.values())
        found = [
            f.finding(passed, self._kernel.claims, has_limits=has_limits) for f in self.faults if f.members
        ]
        return sorted(found, key=lambda finding: (finding.severity.rank, -finding.count))

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _explain_open(self) -> None:
        """Until none is left that has a known fault's traits."""
        refuted: set[tuple[_Open, DistinctFault]] = set()
        while True:
            tries: list[tuple[_Open, DistinctFault, FmhaArgs]] = []
            for item in list(self._open):
                tried = {fault for _, fault in item.earlier}
                for fault in self.faults:
                    if fault in tried or (item, fault) in refuted or not fault.has_traits(item.failed):
                        continue
                    if changed := self._around(fault, item):
                        tries.append((item, fault, changed))
                        break
                    if fault.may_explain(item.failed.result) and self._needs_values(fault, item):
                        self._file(item, fault)
                        break
            if not tries:
                return
            assert self._run
            self._results |= self._run(
                [case for case in dict.fromkeys(c for *_, c in tries) if case not in self._results]
            )
            for item, fault, changed in tries:
                result = self._results.get(changed)
                if result and result.outcome.fails and not self._is_filed(changed):
                    self._open[self._open.index(item)] = _Open(
                        Failed(changed, result), (*item.earlier, (item.failed, fault))
                    )
                elif fault.may_explain(item.failed.result):
                    self._file(item, fault)
                else:
                    refuted.add((item, fault))

    def _needs_values(self, fault: DistinctFault, item: _Open) -> bool:
        """A failure on ordinary noise is not of a fault that needs other values."""
        return item.failed.result.probe != "noise" or all(t.kind is not Kind.VALUES for t in fault.traits)

    def _is_filed(self, case: FmhaArgs) -> bool:
        filed = (member for fault in self.faults for member in fault.members)
        return any(failed.case == case for failed in (*filed, *(item.failed for item in self._open)))

    def _around(self, fault: DistinctFault, item: _Open) -> FmhaArgs | None:
        """The case without one of the fault's traits. They take turns, since a second fault may need any."""
        if (
            not self._run
            or self._is_late
            or len(item.earlier) >= _MOST_CHANGES
            or item.failed.result.outcome in _NOT_STUDIED
        ):
            return None
        self._turn += 1
        turns = [trait for trait in fault.traits if trait.kind in (Kind.INPUT, Kind.FEATURE)]
        first = [t for t in fault.traits if t.kind < Kind.INPUT] or turns[self._turn % (len(turns) or 1) :][
            :1
        ]
        changed = (trait.removed_from(item.failed.case) for trait in (*first, *fault.traits))
        return next(filter(self._is_taken, changed), None)

    def _is_taken(self, case: FmhaArgs) -> bool:
        return not (self._runner.decide(case, self._rules, self._kernel).stop or self._kernel.own_limit(case))

    def _file(self, item: _Open, fault: DistinctFault) -> None:
        """An earlier form that failed in just this way was this fault's too."""
        self._open.remove(item)
        fault.members.append(item.failed)
        last = item.failed.result
        for failed, avoided in item.earlier:
            is_alike = (failed.result.fault, failed.result.probe, failed.result.line) == (
                last.fault,
                last.probe,
                last.line,
            )
            (avoided if avoided.may_explain(failed.result) and not is_alike else fault).members.append(failed)

    def _file_unstudied(self, item: _Open) -> None:
        result = item.failed.result
        alike = [
            f for f in self.faults if f.may_explain(result) and sort_of(f.smallest.result) == sort_of(result)
        ]
        known = (f for f in alike if not f.launches or f.has_traits(item.failed) or item.was_studied)
        if (fault := next(known, None)) is None:
            fault = DistinctFault(item.failed, is_hostile=result.hostile)
            self.faults.append(fault)
        self._file(item, fault)

    def _study(self, item: _Open) -> None:
        result = item.failed.result
        is_unsteady = result.intermittent or result.outcome in _NOT_STUDIED or not result.executed
        if (
            is_unsteady
            or item.was_studied
            or self._studies >= _MOST_STUDIES
            or (self._is_late and self._studies)
        ):
            self._file_unstudied(item)
            return
        fault = self._known_or_new(self._studied(item.failed))
        item.was_studied = True
        if not (fault.has_traits(item.failed) and fault.may_explain(result) and self._around(fault, item)):
            self._file(item, fault)

    def _known_or_new(self, found: DistinctFault) -> DistinctFault:
        for fault in self.faults:
            if fault.is_same(found):
                fault.absorb(found)
                return fault
        self.faults.append(found)
        return found

    def _look_again(self) -> bool:
        """Shrinks one more member of a fault whose traits say little. Returns whether it found a new fault."""
        for fault in self.faults:
            meeting = [r for case, r in self._results.items() if all(t.is_in(case) for t in fault.traits)]
            is_vague = sum(r.outcome.fails for r in meeting) < _TRUSTED_SHARE * len(meeting)
            is_plain = fault.launches and all(trait.kind > Kind.VALUES for trait in fault.traits)
            while is_vague and is_plain and self._shrinks and fault.second_looks < _MOST_SECOND_LOOKS:
                fault.second_looks += 1
                if (
                    self._is_late
                    or self._studies >= _MOST_STUDIES
                    or len(fault.members) <= fault.second_looks
                ):
                    break
                doubted = fault.members[len(fault.members) * fault.second_looks // (_MOST_SECOND_LOOKS + 1)]
                if (other := self._known_or_new(self._studied(doubted))) is not fault:
                    # The new fault comes first from now on, since it says more of its failures.
                    self.faults.sort(key=lambda each: each is fault)
                    self._open += [_Open(member) for member in fault.members if other.has_traits(member)]
                    fault.members = [member for member in fault.members if not other.has_traits(member)]
                    return True
        return False

    def _studied(self, failed: Failed) -> DistinctFault:
        self._studies += 1
        case, result = failed
        avoided = [fault for fault in self.faults if fault.traits and not fault.has_traits(failed)]
        shrinker = Shrinker(self._runner, self._kernel, [_avoiding(avoided, case), *self._rules])
        if self._shrinks:
            seconds = min(_SHRINK_SECONDS, max(self._deadline - time.monotonic(), 0) / 2)
            smallest = shrinker.shrink(case, result, budget=DEFAULT_BUDGET, seconds=seconds)
            self.shrunk.append((result, smallest))
            case, result = smallest.case.as_fmha(), smallest.result
        elif isinstance(self._kernel, WarmKernel) and result.fault and not (result.diagnosis or result.hint):
            result = replace(result, diagnosis=self._kernel.diagnose(case))
        if result.intermittent or "-x-after" in result.argv:
            return DistinctFault(Failed(case, result))
        experiments = Experiments(case, result, self._kernel.claims, self._launch)
        traits = experiments.traits()
        return DistinctFault(
            Failed(case, result), traits, max(experiments.launches, 1), experiments.hostile_only
        )

    def _launch(self, case: FmhaArgs) -> Result | None:
        shrinker = Shrinker(self._runner, self._kernel, self._rules)
        decision = shrinker.decide(case)
        if decision.stop or decision.stand_in or decision.xfails or self._is_late:
            return None
        with self._runner.without_reuse():  # or a case of the search would get this result, with no diagnosis
            result = shrinker.launch(decision)
        return result if result.executed else None


def _promise(item: _Open) -> tuple[bool, bool, float]:
    """A named cause keeps the shrinking on one fault."""
    result = item.failed.result
    return item.was_studied, not (named_cause(result) or result.hint or result.line), flops(item.failed.case)


def _avoiding(faults: Iterable[DistinctFault], start: FmhaArgs) -> Rule:
    """A smaller case stays without the traits that keep `start` clear of these faults."""
    lacking: list[tuple[DistinctFault, Trait]] = [
        (fault, next(trait for trait in fault.traits if not trait.is_in(start))) for fault in faults
    ]

    def known_faults(case: FmhaArgs) -> FmhaArgs:
        for fault, trait in lacking:
            if all(each.is_in(case) for each in fault.traits):
                case = trait.removed_from(case)
        return case

    return Rule(known_faults, name="known_faults")
