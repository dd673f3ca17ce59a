"""Joins the leads of an investigation that are one fault's. To stand alone, a lead needs evidence.

One fault can show under several conditions: a missing maximum overflows on hostile values, and also now and
then under a large scale. A lead is firm if a few traits predict its failures. One that is not firm joins a
fault that could account for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import FEATURES, switched_on
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.findings.leads import Lead, sort_of
from fmha_harness.findings.traits import Kind, Trait, on_probes
from fmha_harness.results.outcome import Outcome

_MOST_TRAITS, _FIRM_SHARE = 3, 0.6
_FEW, _FEW_SHARE = 10, 0.05
_OF_VALUES = ("output", "lse", "gradient")
_OF_THE_MAXIMUM = {"no_max", "max_has_a_floor", "max_before_mask"}
"""Where scores leave the range of `exp`, each of these can look like the others."""
_MASKS = {"not causal", *(feature.name for feature in FEATURES if feature.hides)}
_COMMON = {"causal", "not causal", "type", "probes"}


def distinct_faults(leads: Sequence[Lead], passed: Sequence[FmhaArgs]) -> list[Lead]:
    """Each is the best of its leads, with the members of all."""
    return list(map(_joined, grouped(leads, passed)))


def grouped(leads: Sequence[Lead], passed: Sequence[FmhaArgs]) -> list[list[Lead]]:
    """The leads of each fault, with the one that says most first."""
    firm = {lead: is_firm(lead, passed) for lead in leads}
    groups: list[list[Lead]] = []

    def rank(lead: Lead) -> tuple[int, ...]:
        is_studied = lead.launches or lead.traits
        steering = 1 if lead.refutes else 2 if "top_left" in lead.smallest.case.assume else 0
        return not is_studied, steering, not firm[lead], len(lead.main_traits), -len(lead.members)

    for lead in sorted(leads, key=rank):
        hosts = [group for group in groups if any(_is_same(other, lead) for other in group)]
        for group in hosts[1:]:  # this lead shows them to be one
            if len({each.smallest.result.cause for each in (*hosts[0], *group)} - {None}) < 2:
                hosts[0] += group
                groups.remove(group)
        if not firm[lead]:
            hosts += [group for group in groups if _may_cover(group[0], lead, firm[group[0]])]
            hosts += [group for group in groups if any(_is_excused_form(other, lead) for other in group)]
        if hosts:
            hosts[0].append(lead)
        else:
            groups.append([lead])
    return groups


def is_firm(lead: Lead, passed: Sequence[FmhaArgs]) -> bool:
    if lead.undeclared:
        if len(_features(lead)) > 1:  # a case that could not be made plain may have met it by chance
            return False
        is_of_range = lead.smallest.result.cause in _OF_THE_MAXIMUM
        return not lead.is_rounding or (
            len(lead.members) > max(_FEW, _FEW_SHARE * len(passed)) and not is_of_range
        )
    if not lead.launches or lead.is_chance or len(lead.main_traits) > _MOST_TRAITS:
        return False
    if len(lead.traits) > len(lead.main_traits):  # most cases run only some of the probes
        return len(lead.main_traits) <= 1
    misses = sum(map(lead.is_in, passed))
    failures = max(len(lead.members), 1)
    return failures >= _FIRM_SHARE * (failures + misses)


def _is_same(ours: Lead, theirs: Lead) -> bool:
    first, second = ours.smallest.result, theirs.smallest.result
    if first.outcome is Outcome.ERROR and (first.line, first.message) == (second.line, second.message):
        return True
    if first.cause and first.cause == second.cause:
        return True
    if theirs.refutes and ours.undeclared:
        return not set(ours.undeclared.split()).isdisjoint(theirs.refutes)
    if second.cause in (None, "mask") and not set(ours.refutes).isdisjoint(theirs.smallest.case.assume):
        return True  # it was judged under a declaration that does not hold
    if ours.undeclared or theirs.undeclared:
        return ours.undeclared == theirs.undeclared or (ours.is_rounding and theirs.is_rounding)
    if first.cause and second.cause:
        return False
    if ours.is_declarable and theirs.is_declarable:  # one load may stray for want of either of two checks
        is_alike = ours.main_traits[0].declaration.keys() == theirs.main_traits[0].declaration.keys()
        is_alike &= Outcome.ERROR not in (first.outcome, second.outcome) or sort_of(first) == sort_of(second)
        return is_alike or _names(ours) == _names(theirs)
    if first.line and first.line == second.line:
        return sort_of(first) == sort_of(second)
    if not ours.may_explain(second) or ours.is_hostile != theirs.is_hostile:
        return False
    is_nested = _is_nested(ours, theirs) or _is_nested(theirs, ours)
    return _names(ours) == _names(theirs) or is_nested or _differ_in_mask_alone(ours, theirs)


def _differ_in_mask_alone(ours: Lead, theirs: Lead) -> bool:
    """A feature that is wrong where keys are hidden fails with every kind of mask."""
    names = [_names(lead) - _MASKS for lead in (ours, theirs)]
    has_feature = any(trait.kind is Kind.FEATURE and trait.name in names[0] for trait in ours.traits)
    return has_feature and names[0] == names[1]


def _is_nested(wide: Lead, narrow: Lead) -> bool:
    """`narrow` has the other's traits, and beyond them only sizes or values that brought the fault out."""
    extra = [trait for trait in narrow.traits if trait.name not in _names(wide)]
    return (
        any(trait.kind is not Kind.SIZE for trait in wide.main_traits)
        and _names(wide) <= _names(narrow)
        and all(trait.kind in (Kind.SIZE, Kind.VALUES) for trait in extra)
    )


def _may_cover(host: Lead, lead: Lead, is_host_firm: bool) -> bool:
    ours, theirs = host.smallest.result, lead.smallest.result
    causes = {ours.cause, theirs.cause} - {None}
    if theirs.outcome is Outcome.MISMATCH and sort_of(theirs) in _OF_VALUES and host.is_hostile:
        if theirs.diagnosis and theirs.diagnosis["cause"] == "mask":  # read back on ordinary values
            return False
        return len(causes) < 2 or causes <= _OF_THE_MAXIMUM
    if len(causes) > 1 or not host.may_explain(theirs) or host.undeclared or lead.undeclared:
        return False
    is_vague = not lead.traits or lead.is_chance or len(lead.main_traits) > _MOST_TRAITS
    return (is_vague and not is_host_firm) or not host.traits or bool(_names(host) & _names(lead) - _COMMON)


def _is_excused_form(host: Lead, lead: Lead) -> bool:
    """A declaration may excuse some failures of a fault, as where its error is small."""
    are_wrong = all(each.smallest.result.outcome is Outcome.MISMATCH for each in (host, lead))
    return bool(lead.undeclared and are_wrong and _features(host) & _features(lead) - _COMMON)


def _features(lead: Lead) -> set[str]:
    features = switched_on(lead.smallest.case)
    return {feature.name for feature in features if feature.role is Role.ATTENTION} - {"precision"}


def _joined(group: Sequence[Lead]) -> Lead:
    host, *others = group
    traits = [_widest(trait, host, others) for trait in host.traits]
    named = (lead for lead in group if lead.smallest.result.cause and _names(lead) >= _names(host))
    return replace(
        host,
        smallest=next(named, host).smallest,
        traits=traits,
        refutes=[name for lead in group for name in lead.refutes] if host.undeclared else (),
        members=[member for lead in group for member in lead.members],
    )


def _widest(trait: Trait, host: Lead, others: Sequence[Lead]) -> Trait:
    """Of the traits that differ from this one only in a number, one that more failures have."""
    alike = [(other, lead) for lead in others for other in lead.traits if other.name == trait.name]
    if trait.probes:
        probes = (name for each, _ in ((trait, host), *alike) for name in each.probes)
        return on_probes(list(dict.fromkeys(probes)))
    for other, lead in alike:
        if other.is_in(host.smallest.case) and not trait.is_in(lead.smallest.case):
            trait = other
    return trait


def _names(lead: Lead) -> set[str]:
    return {trait.name for trait in lead.traits}
