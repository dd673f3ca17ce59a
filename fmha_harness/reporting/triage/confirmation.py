"""Puts a group's condition to the test. What separates a report's cases may do so by coincidence."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.reporting.triage.crossing import sides
from fmha_harness.reporting.triage.groups import Basis, Entry, FailureGroup, group_failures
from fmha_harness.reporting.triage.run import case_of, compute_cap
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.wording import counted

Launch = Callable[[Case, Result], Result | None]
"""Runs a case under the rules that a reported one had. None if they stop it."""

_ROUNDS = 6
_TRIES = 8
"""To find, for one question, a case that the rules let through."""
_LEAST_INSIDE = 2
_GROWTH = 3
"""A new case may be this many times the work of the largest in the report."""


class Confirmation:
    """For one kernel. New cases join the evidence, so a condition that they refute gives way to another."""

    def __init__(self, results: Sequence[Result], launch: Launch, *, launches: int, seconds: float) -> None:
        self._results, self._cases = results, [case_of(result) for result in results]
        self._launch, self._launches_left, self._deadline = launch, launches, time.monotonic() + seconds
        ran = [(r, case) for r, case in zip(results, self._cases, strict=True) if r.executed and case]
        self._tried = {case for _, case in ran}
        self._passed = [case.as_fmha() for result, case in ran if result.outcome is Outcome.PASSED]
        self._most_flops = _GROWTH * max((flops(case) for _, case in ran), default=0)
        self._new: list[Entry] = []
        self._draw = random.Random(0)
        self._obstacles: dict[int, str | None] = {}

    def groups(self) -> list[FailureGroup]:
        evidence: dict[object, str] = {}
        groups = group_failures(self._results, self._cases)
        for _ in range(_ROUNDS):
            untested = [g for g in groups if g.basis is Basis.CONDITION and _key(g) not in evidence]
            if not untested:
                break
            for group in untested:
                evidence[_key(group)] = self._obstacle(group) or self._test(group, groups)
            groups = group_failures(self._results, self._cases, self._new)
        unsettled = "unconfirmed: new cases refuted each condition before this one"
        return [replace(group, evidence=evidence.get(_key(group), unsettled)) for group in groups]

    def _obstacle(self, group: FailureGroup) -> str | None:
        """Why new cases would say nothing of this group."""
        first = group.failures[0]
        if group.outcome is Outcome.TIMEOUT:
            return "unconfirmed: each new case would wait out the timeout"
        if id(first) not in self._obstacles:
            if self._is_spent():
                return "unconfirmed: the limit on launches or time was reached"
            self._launches_left -= 1
            again = self._launch(case_of(first) or FmhaArgs(), first)
            if again and compute_cap(again.device) != compute_cap(first.device):
                why = f"it failed on {first.device}, and this is {again.device}"
            else:
                why = "" if again and again.outcome is group.outcome else f"{first.id} does not fail so now"
            self._obstacles[id(first)] = why and f"unconfirmed: {why}"
        return self._obstacles[id(first)]

    def _test(self, group: FailureGroup, groups: list[FailureGroup]) -> str:
        first, cap = group.failures[0], compute_cap(group.failures[0].device)
        failed = [case.as_fmha() for case in map(case_of, group.failures[:200]) if case]
        others = [other for other in groups if other is not group and other.atoms]
        counts = Counter[tuple[bool, bool]]()
        for cases in sides(group.atoms, cap, failed, self._passed, self._draw) if self._passed else ():
            # Under another group's condition, a case would fail for that reason.
            free = (case for case in cases if not any(other.holds(case, cap) for other in others))
            if entry := self._first_launched(list(islice(filter(self._is_new, free), _TRIES)), first):
                result, case = entry
                if result.outcome in (group.outcome, Outcome.PASSED):
                    counts[group.holds(case.as_fmha(), cap), result.outcome is group.outcome] += 1
        inside, outside = counts[True, True], counts[False, False]
        if counts[True, False] or counts[False, True]:
            strays = counted(counts[True, False] + counts[False, True], "new case")
            return f"unconfirmed: {strays} of {counts.total()} went against it"
        if inside < _LEAST_INSIDE or not outside:
            why = "the limit on launches or time was reached" if self._is_spent() else "too few new cases ran"
            return f"unconfirmed: {why} ({inside} inside it, {outside} outside)"
        return f"confirmed: {inside} new cases inside it failed, and {outside} just outside it passed"

    def _is_new(self, case: FmhaArgs) -> bool:
        return case not in self._tried and flops(case) <= self._most_flops

    def _first_launched(self, cases: list[FmhaArgs], like: Result) -> Entry | None:
        for case in () if self._is_spent() else cases:
            self._tried.add(case)
            if result := self._launch(case, like):
                self._launches_left -= 1
                self._new.append((replace(result, kernel=like.kernel), case_of(result) or case))
                return self._new[-1]
        return None

    def _is_spent(self) -> bool:
        return self._launches_left <= 0 or time.monotonic() > self._deadline


def _key(group: FailureGroup) -> object:
    return group.outcome, frozenset(atom.code for atom in group.atoms)
