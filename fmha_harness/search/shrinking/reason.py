"""Whether a smaller case fails for the same reason. Many faults give a wrong value, or NaN."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fmha_harness.cases.args import Case
from fmha_harness.cases.geometry import flops
from fmha_harness.kernels.protocol import ORACLE_FAULTS
from fmha_harness.kernels.warm import WarmKernel
from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.result import Result
from fmha_harness.search.shrinking.signature import signature

_SMALL_STEP = 5
"""A case with a fifth of the work is still a neighbour: both lengths may have been halved."""
_CHEAP_TO_DIAGNOSE = 3e7


class Failure(NamedTuple):
    case: Case
    result: Result


class Reason:
    def __init__(self, first: Failure, kernel: WarmKernel | None) -> None:
        """Without a `kernel` to make experiments on, only the results themselves are compared."""
        self._kernel, self._first = kernel, first
        self._diagnoses: dict[Case, Diagnosis | None] = {}
        self._hinted: dict[Case, bool] = {first.case: True}
        self.met_other_hint = False
        self.cause = first.result.diagnosis["cause"] if first.result.diagnosis else None
        """Once a case on the way has a named cause, every smaller one must have it too."""
        if self.cause:
            self._diagnoses[first.case] = first.result.diagnosis

    @property
    def can_be_named(self) -> bool:
        """A hint says all that a diagnosis could."""
        return (
            bool(self._kernel) and self._first.result.outcome in ORACLE_FAULTS and not self._first.result.hint
        )

    def is_cheap_to_name(self, case: Case) -> bool:
        return bool(self.cause) or not self.can_be_named or flops(case) <= _CHEAP_TO_DIAGNOSE

    def learn_from(self, case: Case) -> None:
        self.cause = self.cause or self._cause_of(case)

    def looks_alike(self, result: Result) -> bool:
        first = self._first.result
        sought = signature(first.outcome, first.message, first.fault)
        has_new_hint = result.hint and not first.hint
        return signature(result.outcome, result.message, result.fault) == sought and not has_new_hint

    def holds(self, smaller: Failure, best: Failure) -> bool:
        """`smaller` looks alike, and `best` is the smallest so far for which this held."""
        if not self._has_same_hint(smaller):
            return False
        if not self.can_be_named:
            return True
        if not self.cause and flops(smaller.case) * _SMALL_STEP >= flops(best.case):
            return True
        self.learn_from(best.case)
        found = self._cause_of(smaller.case)
        if self.cause:
            return found == self.cause
        if found:  # a cause that the larger case was searched for in vain is another fault
            return self._diagnoses[best.case] is None
        return (smaller.result.probe, smaller.result.path) == (best.result.probe, best.result.path)

    def explained(self, failure: Failure) -> Result:
        """With the hint or the diagnosis, which the launches of a search go without."""
        if self._kernel and failure is not self._first and self._first.result.hint:
            hinted = self._kernel.hinted(failure.case, failure.result.outcome)
            if hinted and hinted.hint == self._first.result.hint:
                return replace(failure.result, hint=hinted.hint, output=hinted.output)
        self._cause_of(failure.case)
        return replace(failure.result, diagnosis=self._diagnoses[failure.case])

    def _has_same_hint(self, failure: Failure) -> bool:
        if self._kernel and failure.case not in self._hinted:
            hinted = self._kernel.hinted(failure.case, failure.result.outcome)
            self._hinted[failure.case] = same = (hinted and hinted.hint) == self._first.result.hint
            self.met_other_hint |= bool(hinted) and not same
        return self._hinted.get(failure.case, True)

    def _cause_of(self, case: Case) -> str | None:
        if case not in self._diagnoses:
            # A large case with the quick probes would only be described.
            whole = case.as_fmha()._replace(probe=None) if case.as_fmha().probe == "quick" else case
            self._diagnoses[case] = (
                self._kernel.diagnose(whole) if self._kernel and self.can_be_named else None
            )
        diagnosis = self._diagnoses[case]
        return diagnosis["cause"] if diagnosis else None
