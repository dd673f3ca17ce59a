"""A plan: how many cases run on each GPU, and what becomes of the rest."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from fmha_harness.cases.args import Case
from fmha_harness.errors import SetupError
from fmha_harness.filters.decision import Decision
from fmha_harness.tools.planning.scope import Scope, Visit, Visitor
from fmha_harness.tools.planning.survey import survey

LAUNCHED = ("run", "unverified", "xfail")
STOPPED = ("skip", "mock")
_DIGEST_BITS = 40


class Fate(NamedTuple):
    effect: str
    """One of `LAUNCHED` or `STOPPED`."""
    rule: str = ""


class Kind(NamedTuple):
    """The grain at which a plan file tells cases apart."""

    precision: str
    head_dim: int


Fates = Counter[Fate]


def fate_of(decision: Decision) -> Fate:
    if decision.stop:
        return _fate(decision.stop.effect, decision.stop.rule)
    if decision.stand_in:
        return _fate("mock", next(step.rule for step in reversed(decision.steps) if step.effect == "mock"))
    if decision.case.skip_checks:
        return _fate("unverified", "")
    return _fate("xfail", decision.xfails[0][0]) if decision.xfails else _fate("run", "")


_fate = lru_cache(maxsize=1024)(Fate)


def launched(fates: Fates) -> int:
    return sum(count for fate, count in fates.items() if fate.effect in LAUNCHED)


@dataclass
class GpuPlan:
    kinds: defaultdict[Kind, Fates] = field(default_factory=lambda: defaultdict(Counter))
    sweeps: defaultdict[str, Fates] = field(default_factory=lambda: defaultdict(Counter))
    digests: Counter[str] = field(default_factory=Counter)
    """Of each sweep's launches, as a sum, so that their order does not matter."""

    @property
    def fates(self) -> Fates:
        return sum(self.sweeps.values(), Counter())

    def digest(self, sweep: str) -> str:
        return f"{self.digests[sweep] % (1 << _DIGEST_BITS):0{_DIGEST_BITS // 4}x}"


@dataclass
class Plan:
    scope: Scope
    gpus: dict[str, GpuPlan]
    notices: list[str]


def make_plan(scope: Scope, on_launch: Visitor | None = None) -> Plan:
    """`on_launch` sees each case that would be launched."""
    counts: defaultdict[tuple[str, str, str, int, Fate], int] = defaultdict(int)
    gpus = {label: GpuPlan() for label in scope.gpus}
    errors: list[str] = []

    def count(visit: Visit) -> None:
        sweep, name, gpu, (case, *_), decision = visit
        fate = fate_of(decision)
        counts[gpu, sweep, case.precision, case.head_dim, fate] += 1
        if fate.effect in LAUNCHED:
            gpus[gpu].digests[sweep] += _digest(decision.case, fate.effect)
            if on_launch:
                on_launch(visit)
        elif fate.effect == "error" and decision.stop and not errors:
            errors.append(f"{decision.stop.reason}, for {sweep}[{name}] on {gpu}; mend that rule")

    notices = survey(scope, count).notices
    if errors:
        raise SetupError(errors[0])
    for (gpu, sweep, precision, head_dim, fate), number in counts.items():
        gpus[gpu].kinds[Kind(precision, head_dim)][fate] += number
        gpus[gpu].sweeps[sweep][fate] += number
    return Plan(scope, gpus, notices)


@lru_cache(maxsize=16)  # a case comes once for each GPU in turn
def _digest(case: Case, effect: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{effect} {case.id}".encode()).digest()[: _DIGEST_BITS // 8], "big")
