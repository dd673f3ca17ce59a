"""Asks a kernel's own checks about a case, without computing it, so that the search can keep within them."""

from __future__ import annotations

from functools import cache

from fmha_harness.attention.parts import OWN_PARAMETERS
from fmha_harness.calling import KernelRaised
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.kernels.worker.own_checks import CHECKS_ONLY, STOPPED, OwnLimit
from fmha_harness.kernels.worker.raised_at import triton_functions
from fmha_harness.oracle.blank import blank_calls
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.subject import Subject

_MOST_WHOLE_CALLS, _MOST_WHOLE_FLOPS = 100, 5e7
"""For a kernel that can't be stopped before it computes. Its other cases meet its checks at their launch."""


@cache
def asker_of(subject: Subject) -> _Asker:
    return _Asker(subject)


class _Asker:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._has_static_asserts = any("static_assert" in function.src for function in triton_functions())
        self._whole_calls = 0
        self._compiled: dict[object, str | None] = {}
        """What the static asserts said of each type and head size, on which they mostly depend."""

    def limit(self, case: FmhaArgs) -> str | None:
        if self._whole_calls >= _MOST_WHOLE_CALLS or (self._whole_calls and flops(case) > _MOST_WHOLE_FLOPS):
            return None
        if (check := self._ask(case, compiles=False)) or not self._has_static_asserts:
            return check
        key = (case.precision, case.head_dim, case.head_dim_v)
        if key not in self._compiled:
            self._compiled[key] = self._ask(case, compiles=True)
        return self._compiled[key]

    def _ask(self, case: FmhaArgs, *, compiles: bool) -> str | None:
        problem = self._subject.problem(case)
        try:
            for given in blank_calls(problem):
                features = {name: value for name, value in given.items() if value is not None}
                features[OWN_PARAMETERS] = {**given.get(OWN_PARAMETERS, {}), CHECKS_ONLY: compiles}
                qkv = [features.pop(name) for name in "qkv"]
                if self._subject.call(problem, qkv, features) is not STOPPED:
                    self._whole_calls += 1
        except KernelRaised as raised:
            return str(raised.__cause__) if isinstance(raised.__cause__, OwnLimit) else None
        except Fault:  # the launch of this case will show it
            return None
        return None
