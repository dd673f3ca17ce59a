"""Sorts a run's failures into distinct faults, and looks behind each fault for the next.

A failure that no known fault explains is shrunk, and the traits that it needs are found. Any other failure
with those traits is then launched without one of them. If it passes, it was that fault's. If it still fails,
it is a new failure, which the first fault had hidden.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fmha_harness.attention.features import switched_on
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops, sequence_groups
from fmha_harness.filters.rule import Rule
from fmha_harness.findings.conditions import Experiments
from fmha_harness.findings.grouping import distinct_faults, grouped, is_firm
from fmha_harness.findings.leads import Failed, Lead, is_rounding, sort_of
from fmha_harness.findings.survey import input_variants, plain_cases
from fmha_harness.findings.traits import Kind, Trait
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.kernels.stock import checker
from fmha_harness.results.finding import Finding
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.running.runner import Runner
from fmha_harness.shrink.launches import Shrinker, Smallest
from fmha_harness.shrink.reason import with_hint
from fmha_harness.shrink.search import DEFAULT_BUDGET

RunCases = Callable[[list[FmhaArgs]], Mapping[FmhaArgs, Result]]
"""Runs them as cases of the search. It leaves out those that it did not come to."""

_SHRINK_SECONDS, _ALL_SECONDS = 60.0, 600.0
_MOST_STUDIES, _MOST_SECOND_LOOKS, _MOST_CHANGES = 24, 3, 5
_NOT_STUDIED = (Outcome.TIMEOUT, Outcome.XPASSED, Outcome.OOM)
"""Each try would wait out the timeout, pass by right, or need a new worker."""
_SPREAD = _MOST_SECOND_LOOKS + 1
_MOST_IN_VAIN = 3
"""After so many studies in a row of one sort of failure that found no new fault, the rest of that sort are
taken to be known too."""


@dataclass(eq=False)
class _Open:
    """A failure that no fault has explained yet."""

    failed: Failed
    earlier: tuple[tuple[Failed, Lead], ...] = ()
    """The failures from which it was made, each by taking away a trait of that fault."""
    studied_as: Lead | None = None
    is_plain: bool = False
    """It differs from a passing case in one kind of input alone."""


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
        self._leads: list[Lead] = []
        self.shrunk: list[tuple[Result, Smallest]] = []
        self._results: dict[FmhaArgs, Result] = {}
        self._open: list[_Open] = []
        self._studies, self._seconds, self._deadline = 0, _ALL_SECONDS, math.inf
        self._turn = 0
        self._in_vain: dict[object, list[Lead]] = defaultdict(list)
        """For each sort of failure, the leads since the last that was of a new fault."""
        self._hazards: list[Trait] | None = None
        """The kinds of input that alone make a plain case fail."""

    def note(self, case: FmhaArgs, result: Result) -> None:
        """Of the search's own cases."""
        if case not in self._results and result.outcome.fails:
            self._open.append(_Open(Failed(case, result)))
        self._results.setdefault(case, result)

    def settle(self, deadline: float = math.inf) -> None:
        """Afterwards every failure so far is in a fault. Past the `deadline`, that takes no more launches."""
        started = time.monotonic()
        self._deadline = min(deadline, started + self._seconds)
        if self._open and self._hazards is None:
            self._survey()
        while self._open:
            self._explain_open()
            if self._open:
                self._study(min(self._open, key=_promise))
            elif not self._look_again():
                break
        self._seconds -= time.monotonic() - started

    def steered(self, cases: Iterable[FmhaArgs]) -> list[FmhaArgs]:
        """Each without a trait of every fault that it would meet."""
        passed, changed = self._passed(), []
        leads = [lead for lead in self._leads if lead.traits and is_firm(lead, passed)]
        for case in cases:
            for lead in leads:
                if lead.is_in(case):
                    case = self._without(lead, case) or case
            changed.append(case)
        return [case for case in dict.fromkeys(changed) if case not in self._results] if leads else changed

    def findings(self) -> list[Finding]:
        """It launches nothing, so it can follow a Ctrl-C."""
        self._deadline = -math.inf
        while self._open:
            self._file_unstudied(self._open[0])
        passed = self._passed()
        has_limits = any(result.limit for result in self._results.values())
        faults = distinct_faults(self._leads, passed)
        claims = self._kernel.claims
        wrapper = self._kernel.wrapper if isinstance(self._kernel, WarmKernel) else None
        meant = set(wrapper.meant_for if wrapper else ())
        if claims and {"kv_lens", "cu_seqlens_kv"}.intersection(claims.features):
            meant |= {"equal_lengths", "whole_tiles"}
        found = [f.finding(passed, claims, meant, has_limits=has_limits) for f in faults if f.members]
        return sorted(found, key=lambda finding: (finding.severity.rank, -finding.count))

    def _passed(self) -> list[FmhaArgs]:
        return [case for case, result in self._results.items() if result.outcome is Outcome.PASSED]

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _survey(self) -> None:
        """A kernel often lacks several checks of its inputs, and a small case meets them all at once."""
        self._hazards = []
        if not (self._run and self._kernel.claims) or self._is_late:
            return
        plain = next(filter(self._is_taken, plain_cases(self._open[0].failed.case)), None)
        self._run_new([plain] if plain else [])
        if plain not in self._results or self._results[plain].outcome is not Outcome.PASSED:
            return
        variants = {case: trait for case, trait in input_variants(plain) if self._is_taken(case)}
        self._run_new(list(variants))
        for case, trait in variants.items():
            if case in self._results and self._results[case].outcome.fails and not self._is_filed(case):
                self._hazards.append(trait)
                self._open.append(_Open(Failed(case, self._results[case]), is_plain=True))

    def _run_new(self, cases: Iterable[FmhaArgs]) -> None:
        assert self._run
        self._results |= self._run([case for case in dict.fromkeys(cases) if case not in self._results])

    def _explain_open(self) -> None:
        """Until none is left that has a known fault's traits."""
        refuted: set[tuple[_Open, Lead]] = set()
        while True:
            tries: list[tuple[_Open, Lead, FmhaArgs]] = []
            for item in list(self._open):
                tried = {fault for _, fault in item.earlier}
                for fault in self._leads:
                    if fault in tried or (item, fault) in refuted or not fault.is_in(item.failed.case):
                        continue
                    if changed := self._around(fault, item):
                        tries.append((item, fault, changed))
                        break
                    if fault.may_explain(item.failed.result) and self._needs_values(fault, item):
                        self._file(item, fault)
                        break
            if not tries:
                return
            self._run_new(changed for *_, changed in tries)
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

    def _needs_values(self, fault: Lead, item: _Open) -> bool:
        """A failure on ordinary noise is not of a fault that needs other values."""
        return item.failed.result.probe != "noise" or all(t.kind is not Kind.VALUES for t in fault.traits)

    def _is_filed(self, case: FmhaArgs) -> bool:
        filed = (member for fault in self._leads for member in fault.members)
        return any(failed.case == case for failed in (*filed, *(item.failed for item in self._open)))

    def _around(self, fault: Lead, item: _Open) -> FmhaArgs | None:
        if (
            not self._run
            or self._is_late
            or len(item.earlier) >= _MOST_CHANGES
            or item.failed.result.outcome in _NOT_STUDIED
        ):
            return None
        return self._without(fault, item.failed.case)

    def _without(self, fault: Lead, case: FmhaArgs) -> FmhaArgs | None:
        """The case without one of the fault's traits. They take turns, since a second fault may need any."""
        self._turn += 1
        first = [trait for trait in fault.traits if trait.kind < Kind.INPUT]
        turns = [trait for trait in fault.traits if trait.kind in (Kind.INPUT, Kind.FEATURE)]
        if turns and not first:
            first = [turns[self._turn % len(turns)]]
        changed = (self._answerable(trait.removed_from(case)) for trait in (*first, *fault.traits))
        return next((other for other in changed if other and other != case and self._is_taken(other)), None)

    def _answerable(self, case: FmhaArgs) -> FmhaArgs | None:
        """NVIDIA's checker aborts on most lengths, unless they are asked for in its own way."""
        return checker.answerable(case) if self._kernel.nvidia else case

    def _is_taken(self, case: FmhaArgs) -> bool:
        if not any(group.queries for group in sequence_groups(case)):
            return False
        return not (self._runner.decide(case, self._rules, self._kernel).stop or self._kernel.own_limit(case))

    def _file(self, item: _Open, fault: Lead) -> None:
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
        known = (
            lead
            for lead in self._leads
            if lead.may_explain(result) and (not lead.launches or lead.is_in(item.failed.case))
        )
        if (lead := item.studied_as or next(known, None)) is None:
            self._leads.append(lead := Lead(item.failed, is_hostile=result.hostile))
        self._file(item, lead)

    def _study(self, item: _Open) -> None:
        result = item.failed.result
        is_unsteady = result.intermittent or result.outcome in _NOT_STUDIED or not result.executed
        is_spent = self._studies >= _MOST_STUDIES or (self._is_late and self._studies)
        if is_unsteady or item.studied_as or is_spent:
            self._file_unstudied(item)
            return
        if known := self._known_by_now(result):
            self._file(item, known)
            return
        item.studied_as = lead = self._studied(item.failed, self._hazards if item.is_plain else None)
        self._add(lead, result)
        if not (lead.is_in(item.failed.case) and lead.may_explain(result) and self._around(lead, item)):
            self._file(item, lead)

    def _known_by_now(self, result: Result) -> Lead | None:
        in_vain = self._in_vain[_look_of(result)]
        fitting = (lead for lead in reversed(in_vain) if lead.may_explain(result))
        return next(fitting, None) if len(in_vain) >= _MOST_IN_VAIN else None

    def _add(self, lead: Lead, studied: Result) -> bool:
        """Returns whether it is of a new fault."""
        self._leads.append(lead)
        is_new = [lead] in grouped(self._leads, self._passed())
        sort = _look_of(studied)
        self._in_vain[sort] = [] if is_new else [*self._in_vain[sort], lead]
        return is_new

    def _look_again(self) -> bool:
        """Shrinks more members of a lead whose traits say little. Returns whether it found a new fault."""
        for lead in [lead for lead in self._leads if self._is_vague(lead)]:
            while lead.second_looks < min(_MOST_SECOND_LOOKS, len(lead.members) - 1):
                if (
                    self._is_late
                    or self._studies >= _MOST_STUDIES
                    or self._known_by_now(lead.smallest.result)
                ):
                    return False
                lead.second_looks += 1
                member = lead.members[len(lead.members) * lead.second_looks // _SPREAD]
                if self._add(other := self._studied(member), member.result):
                    # The new lead comes first from now on, since it says more of its failures.
                    self._leads.sort(key=lambda each: each is lead)
                    self._open += [_Open(member) for member in lead.members if other.is_in(member.case)]
                    lead.members = [member for member in lead.members if not other.is_in(member.case)]
                    return True
        return False

    def _is_vague(self, lead: Lead) -> bool:
        is_plain = lead.launches and all(trait.kind > Kind.VALUES for trait in lead.traits)
        is_settled = lead.smallest.result.cause and any(trait.kind is Kind.FEATURE for trait in lead.traits)
        return bool(self._shrinks and is_plain and not is_settled) and not is_firm(lead, self._passed())

    def _studied(self, failed: Failed, hazards: Sequence[Trait] | None = None) -> Lead:
        self._studies += 1
        case, result = failed
        if (
            case.after
            and (alone := self._launch(case._replace(after=())))
            and alone.outcome is result.outcome
        ):
            case, result = case._replace(after=()), alone
        if isinstance(self._kernel, WarmKernel) and not (result.hint or result.diagnosis):
            hinted = self._kernel.hinted(
                self._runner.decide(case, self._rules, self._kernel).case, result.outcome
            )
            result = with_hint(result, hinted) if hinted else result
        known = [*(fault.traits for fault in self._leads), *([trait] for trait in hazards or ())]
        avoided = [traits for traits in known if not all(trait.is_in(case) for trait in traits)]
        shrinker = Shrinker(
            self._runner, self._kernel, [_avoiding(avoided, case, self._answerable), *self._rules]
        )
        if self._shrinks:
            # A plain case is simple already, and what is wrong with it is seldom the worst.
            budget, share = (DEFAULT_BUDGET // 3, 12) if hazards else (DEFAULT_BUDGET, 4)
            seconds = min(_SHRINK_SECONDS, max(self._deadline - time.monotonic(), 0) / share)
            smallest = shrinker.shrink(case, result, budget=budget, seconds=seconds)
            self.shrunk.append((result, smallest))
            case, result = smallest.case.as_fmha(), smallest.result
        elif isinstance(self._kernel, WarmKernel) and result.fault and not (result.diagnosis or result.hint):
            result = replace(result, diagnosis=self._kernel.diagnose(case))
        if result.intermittent or "-x-after" in result.argv:
            return Lead(Failed(case, result))
        if not (self._shrinks or self._run):  # the quickest answer was asked for
            return Lead(Failed(case, result), is_hostile=result.hostile)
        case, result = self._without_steering(Failed(case, result))
        if self._is_hint_misleading(case, result):
            result = replace(result, hint=None, assumptions=[])
        experiments = Experiments(case, result, self._kernel.claims, self._launch)
        traits = experiments.traits()
        launches = experiments.launches if self._is_late else max(experiments.launches, 1)
        lead = Lead(Failed(case, result), traits, launches, experiments.hostile_only, experiments.is_chance)
        lead.refutes = [name for name in case.assume if self._passes_without(name, case, result.probe)]
        return lead

    def _is_hint_misleading(self, case: FmhaArgs, result: Result) -> bool:
        """A convention holds whatever is done to the scores. A failure that needs a softcap, say, is a fault
        of the softcap."""
        if not result.assumptions or is_rounding(result.assumptions[0]):
            return False
        scoring = (feature for feature in switched_on(case) if feature.overrides("score"))
        return any(self._passes(case._replace(**feature.off)) for feature in scoring)

    def _passes_without(self, assumed: str, case: FmhaArgs, probe: str | None) -> bool:
        others = tuple(name for name in case.assume if name != assumed)
        return self._passes(case._replace(assume=others, probe=probe or case.probe))

    def _passes(self, case: FmhaArgs) -> bool:
        return (result := self._launch(case)) is not None and result.outcome is Outcome.PASSED

    def _without_steering(self, failed: Failed) -> Failed:
        """Its command need not carry the flags that kept other faults away."""
        case, result = failed
        plainer = case._replace(assume=(), skipped_probes=())
        for other in dict.fromkeys(
            [plainer, plainer._replace(probe=result.probe)] if plainer != case else []
        ):
            if (again := self._launch(other)) and again.message == result.message:
                return Failed(other, replace(result, id=again.id, argv=again.argv))
        return failed

    def _launch(self, case: FmhaArgs) -> Result | None:
        asked = None if self._is_late else self._answerable(case)
        return Shrinker(self._runner, self._kernel, self._rules).try_alone(asked) if asked else None


def _look_of(result: Result) -> object:
    """Finer than its sort: a fault that needs particular values is not one that noise shows."""
    return sort_of(result), result.outcome, result.fault, result.probe == "noise"


def _promise(item: _Open) -> tuple[float, ...]:
    """A named cause keeps the shrinking on one fault."""
    result = item.failed.result
    is_named = result.cause or result.hint or result.line
    return (
        bool(item.studied_as),
        not item.is_plain,
        len(item.failed.case.after),
        not is_named,
        flops(item.failed.case),
    )


def _avoiding(
    faults: Iterable[Sequence[Trait]], start: FmhaArgs, answerable: Callable[[FmhaArgs], FmhaArgs | None]
) -> Rule:
    """A smaller case stays without the traits that keep `start` clear of these faults."""
    lacking = [(traits, next(trait for trait in traits if not trait.is_in(start))) for traits in faults]

    def known_faults(case: FmhaArgs) -> FmhaArgs:
        for traits, trait in lacking:
            if all(each.is_in(case) for each in traits):
                case = answerable(trait.removed_from(case)) or start
        return case

    return Rule(known_faults, name="known_faults")
