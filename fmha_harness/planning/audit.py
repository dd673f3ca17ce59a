"""Finds the rules that have stopped mattering, and the features that the rules leave untested."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import OWNERS
from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cases.fields import LAYOUT, PRECISION
from fmha_harness.errors import suggest
from fmha_harness.filters.decision import hear_all
from fmha_harness.filters.rule import Conditional, Constant, Rule
from fmha_harness.filters.waivers.waiver import Waiver
from fmha_harness.planning.plan import ruling_of
from fmha_harness.planning.scope import Scope
from fmha_harness.planning.survey import PlannedCase, Survey


class AuditFinding(NamedTuple):
    rule: str
    place: str
    problem: str


class Audit(NamedTuple):
    findings: list[AuditFinding]
    accepted: list[AuditFinding]
    in_no_sweep: list[str]
    """Features."""
    unexercised: dict[str, list[str]]
    """For each GPU, the features that the sweeps have but that no verified case there has."""
    notices: list[str]


class _Evidence:
    def __init__(self) -> None:
        self.asked: dict[str, Rule] = {}
        self.decisive: set[str] = set()
        """Rules that were the first to skip a case."""
        self.company: defaultdict[str, set[frozenset[str]]] = defaultdict(set)
        """For each case that a rule had an opinion on, the other rules that skip it."""
        self.errors: dict[str, str] = {}
        self.swept: set[str] = set()
        self.exercised: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, planned: PlannedCase) -> None:
        for gpu in planned.gpus:
            self._hear(planned, gpu)
        case = planned.decision.case
        self.swept |= features(planned.case) | features(case)
        if ruling_of(planned.decision).effect == "run" and not case.force_cpu:
            for gpu in planned.gpus:
                self.exercised[gpu] |= features(case)

    def _hear(self, planned: PlannedCase, gpu: str) -> None:
        spoke: set[str] = set()
        skipped: set[tuple[str, str]] = set()
        for rule, steps in hear_all(planned.question(gpu)):
            self.asked[rule.name] = rule
            for step in steps:
                if step.effect == "error" and not skipped:  # later rules may count on the skip
                    self.errors.setdefault(rule.name, f"{step.reason}, for {planned.name} on {gpu}")
                if step.effect not in ("none", "error"):
                    spoke.update((rule.name, step.rule))  # they differ inside `when` and `unless`
                if step.effect == "skip":
                    self.decisive.update(() if skipped else (rule.name, step.rule))
                    skipped.add((rule.name, step.rule))
        for name in spoke:
            self.company[name].add(frozenset(names[0] for names in skipped if name not in names))


def audit(scope: Scope, survey: Survey) -> Audit:
    evidence = _Evidence()
    runner, notices, accepted = survey(scope, evidence.add)
    rules = {rule.name: rule for rule in (*runner.project_rules, *runner.waivers)}
    listed = {inner.name for rule in evidence.asked.values() for inner in _with_parts(rule)}
    notices += [
        f"fmha_audit_accept names {name}, which is no rule; {suggest(name, rules)}"
        for name in accepted
        if name not in rules and name not in listed
    ]
    # One that binds other kernels is audited with --kernel. Lambdas can't be told apart by name.
    rules = {name: rule for name, rule in rules.items() if name in listed or not rule.kernels}
    own = {name: rule for name, rule in evidence.asked.items() if name.isidentifier()}
    declared = ("fmha_harness.",)
    rules |= {
        name: rule
        for name, rule in own.items()
        if not isinstance(rule, Constant)
        and not getattr(rule.function, "__module__", "").startswith(declared)
    }
    problems = {name: "no sweep lists it" for name in rules if name not in listed}
    problems |= {name: "matches nothing" for name in rules if name in listed and name not in evidence.company}
    problems |= dict(_shadowed(evidence, [name for name in rules if name in evidence.company]))
    binding = {name: f"raises: {error}" for name, error in evidence.errors.items()}
    binding |= {w.name: f"expired on {w.expires}: {w.verdict.reason}" for w in runner.waivers if w.expired}
    findings = [
        AuditFinding(name, _place(rules.get(name) or evidence.asked[name], scope.root), problem)
        for name, problem in (problems | binding).items()
    ]
    excused = [finding for finding in findings if finding.rule in accepted and finding.rule not in binding]
    return Audit(
        [finding for finding in findings if finding not in excused],
        excused,
        sorted(KNOWN_FEATURES - evidence.swept),
        {gpu: sorted(evidence.swept - evidence.exercised[gpu], key=_in_order) for gpu in scope.gpus},
        notices,
    )


def _shadowed(evidence: _Evidence, names: list[str]) -> Iterator[tuple[str, str]]:
    """Rules that can all go without any case's ruling changing: of two twins, only the later one."""
    gone: set[str] = set()
    for name in sorted(names, key=evidence.decisive.__contains__):
        cases = [others - gone for others in evidence.company[name]]
        if all(cases):
            gone.add(name)
            yield name, f"shadowed by {', '.join(_few_that_cover(cases))}"


def _few_that_cover(cases: list[frozenset[str]]) -> Iterator[str]:
    while cases:
        best = max(sorted(frozenset().union(*cases)), key=lambda name: sum(name in case for case in cases))
        cases = [case for case in cases if best not in case]
        yield best


def _with_parts(rule: Rule) -> Iterator[Rule]:
    yield rule
    for inner in rule.rules if isinstance(rule, Conditional) else ():
        yield from _with_parts(inner)


def _place(rule: Rule, root: Path) -> str:
    return (rule.locate() if isinstance(rule, Waiver) else rule.location).removeprefix(f"{root}/")


def _in_order(feature: str) -> tuple[int, str]:
    return (int(feature[2:]), "") if feature.startswith("d=") else (0, feature)


_SIZES = ("seq_len", "min_seq_len", "head_dim", "batch", "num_head")
_OPTIONAL = {
    name: (index, default)
    for index, (name, default) in enumerate(FmhaArgs.table.defaults.items())
    if name not in (*_SIZES, "precision", "layout") and OWNERS[name].role is not Role.RUN
}
_NAMES = {"force_non_warp_specialization": "warp_specialization"}
"""Its default is true, so the feature is the opposite."""
_CROSS = "cross_attention"

KNOWN_FEATURES = frozenset({*PRECISION.flags, *LAYOUT.flags, *(_NAMES.get(n, n) for n in _OPTIONAL), _CROSS})


@lru_cache(maxsize=16)
def features(case: Case) -> frozenset[str]:
    plain = {case.precision, f"d={case.head_dim}"}
    if isinstance(case, FmhcaArgs):
        return frozenset({*plain, _CROSS})
    chosen = (
        _NAMES.get(name, name)
        for name, (index, default) in _OPTIONAL.items()
        if case[index] != default and OWNERS[name].has_effect(case)
    )
    return frozenset({*plain, case.layout, *chosen})
