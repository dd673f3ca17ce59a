"""Whether a smaller case fails for the same reason. Many faults give a wrong value, or NaN."""

from __future__ import annotations

import math
import re
import time
from dataclasses import replace
from typing import NamedTuple

from fmha_harness.cases.args import Case
from fmha_harness.cases.geometry import flops, query_length
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.python.protocol import ORACLE_FAULTS
from fmha_harness.kernels.python.warm import WarmKernel
from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result

_SMALL_STEP = 5
"""A case with a fifth of the work is still a neighbour: both lengths may have been halved."""
_CHEAP_TO_DIAGNOSE, _LEAST_ROWS = 1e7, 64
"""In FLOP. A decode costs as much as so many rows, since its keys must be drawn."""
_LEAST_PATIENCE = 10.0


class Failure(NamedTuple):
    case: Case
    result: Result


class Reason:
    def __init__(self, first: Failure, kernel: WarmKernel | None) -> None:
        """Without a `kernel` to make experiments on, only the results themselves are compared."""
        self._kernel, self._first = kernel, first
        self._diagnoses: dict[Case, Diagnosis | None] = {}
        self._hinted: dict[Case, bool] = {first.case: True}
        self._slowest = 0.0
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
        return not self.can_be_named or _is_cheap(case)

    def is_shown_by(self, case: Case) -> bool:
        return not self.cause or self._cause_of(case) == self.cause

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
        is_near = flops(smaller.case) * _SMALL_STEP >= flops(best.case)
        if not self.cause and (not is_near or (_is_cheap(best.case) and not self._diagnoses)):
            self.cause = self._cause_of(best.case)
        if is_near and not (self.cause and _is_cheap(smaller.case)):
            return True  # the case that the search ends on is diagnosed in any event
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
                return with_hint(failure.result, hinted)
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
            self._diagnoses[case] = self._diagnose(case) if self.can_be_named else None
        diagnosis = self._diagnoses[case]
        return diagnosis["cause"] if diagnosis else None

    def _diagnose(self, case: Case) -> Diagnosis | None:
        """One that takes far longer than the others is given up, so that it leaves the search some time."""
        assert self._kernel
        if case.as_fmha().probe == "quick":  # a large one would only be described
            case = case.as_fmha()._replace(probe=None)
        started, patience = time.monotonic(), max(_LEAST_PATIENCE, 3 * self._slowest)
        if diagnosis := self._kernel.diagnose(case, patience if self._slowest else math.inf):
            self._slowest = max(self._slowest, time.monotonic() - started)
        return diagnosis


def with_hint(result: Result, hinted: Reading) -> Result:
    return replace(result, hint=hinted.hint, assumptions=hinted.assumptions, output=hinted.output)


def _is_cheap(case: Case) -> bool:
    return flops(case) * max(1, _LEAST_ROWS / max(query_length(case.as_fmha()), 1)) <= _CHEAP_TO_DIAGNOSE


_NUMBERS = re.compile(r"0x[0-9a-fA-F]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_SAME_FAULT = {"bias": "value"}
"""A bias in a large case shows as a wrong value in another."""


def signature(outcome: Outcome, message: str, fault: str | None) -> tuple[Outcome, str]:
    """The outcome, with the oracle's kind of fault or else the message without its numbers."""
    if fault:
        return outcome, _SAME_FAULT.get(fault, fault)
    if outcome in (Outcome.MISMATCH, Outcome.TIMEOUT, Outcome.OOM):
        return outcome, ""
    if message.startswith("exit code") or ": exit code" in message:
        return outcome, message
    return outcome, _NUMBERS.sub("", message)
