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
from fmha_harness.filters.waivers.waiver import idle_notices
from fmha_harness.planning.scope import Scope
from fmha_harness.planning.survey import Listener, PlannedCase, Survey

LAUNCHED = ("run", "unverified", "xfail")
STOPPED = ("skip", "mock")
_DIGEST_BITS = 40


class Ruling(NamedTuple):
    """What the rules make of a case."""

    effect: str
    """One of `LAUNCHED` or `STOPPED`."""
    rule: str = ""


class Kind(NamedTuple):
    """The grain at which a plan file tells cases apart."""

    precision: str
    head_dim: int


Rulings = Counter[Ruling]


def ruling_of(decision: Decision) -> Ruling:
    if decision.stop:
        return _ruling(decision.stop.effect, decision.stop.rule)
    if decision.stand_in:
        return _ruling("mock", next(step.rule for step in reversed(decision.steps) if step.effect == "mock"))
    if decision.case.skip_checks:
        return _ruling("unverified", "")
    return _ruling("xfail", decision.xfails[0][0]) if decision.xfails else _ruling("run", "")


_ruling = lru_cache(maxsize=1024)(Ruling)


def launched(rulings: Rulings) -> int:
    return sum(count for ruling, count in rulings.items() if ruling.effect in LAUNCHED)


@dataclass
class GpuPlan:
    kinds: defaultdict[Kind, Rulings] = field(default_factory=lambda: defaultdict(Counter))
    sweeps: defaultdict[str, Rulings] = field(default_factory=lambda: defaultdict(Counter))
    digests: Counter[str] = field(default_factory=Counter)
    """Of each sweep's launches, as a sum, so that their order does not matter."""

    @property
    def rulings(self) -> Rulings:
        return sum(self.sweeps.values(), Counter())

    def digest(self, sweep: str) -> str:
        return f"{self.digests[sweep] % (1 << _DIGEST_BITS):0{_DIGEST_BITS // 4}x}"


@dataclass
class Plan:
    scope: Scope
    gpus: dict[str, GpuPlan]
    notices: list[str]


def make_plan(
    scope: Scope, survey: Survey, on_launch: Listener | None = None, *, for_file: bool = False
) -> Plan:
    """`on_launch` sees each case that would be launched. Only a plan `for_file` has digests."""
    counts: defaultdict[tuple[tuple[str, ...], str, str, int, Ruling], int] = defaultdict(int)
    digests: defaultdict[tuple[tuple[str, ...], str], int] = defaultdict(int)
    digester = _Digester()
    opinions: set[str] = set()
    errors: list[str] = []

    def count(planned: PlannedCase) -> None:
        sweep, _, case, labels, decision, _ = planned
        ruling = ruling_of(decision)
        counts[labels, sweep, case.precision, case.head_dim, ruling] += 1
        for rule, effect, _reason in decision.steps:
            if effect != "none":
                opinions.add(rule)
        if ruling.effect in LAUNCHED:
            if for_file:
                digests[labels, sweep] += digester.digest(decision.case, ruling.effect)
            if on_launch:
                on_launch(planned)
        elif ruling.effect == "error" and decision.stop and not errors:
            errors.append(f"{decision.stop.reason}, for {planned.test} on {labels[0]}; mend that rule")

    runner, notices, _ = survey(scope, count)
    if errors:
        raise SetupError(errors[0])
    gpus = {label: GpuPlan() for label in scope.gpus}
    for (labels, sweep, precision, head_dim, ruling), number in counts.items():
        for label in labels:
            gpus[label].kinds[Kind(precision, head_dim)][ruling] += number
            gpus[label].sweeps[sweep][ruling] += number
    for (labels, sweep), digest in digests.items():
        for label in labels:
            gpus[label].digests[sweep] += digest
    return Plan(scope, gpus, notices + idle_notices(runner.waivers, opinions))


class _Digester:
    """Remembers the last launch, since a case comes once for each group of GPUs in turn."""

    _last: tuple[Case | None, str, int] = (None, "", 0)

    def digest(self, case: Case, effect: str) -> int:
        last_case, last_effect, number = self._last
        if case is not last_case or effect != last_effect:
            hashed = hashlib.sha256(f"{effect} {case.id}".encode()).digest()
            number = int.from_bytes(hashed[: _DIGEST_BITS // 8], "big")
            self._last = case, effect, number
        return number
