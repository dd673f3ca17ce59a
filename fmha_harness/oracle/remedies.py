"""Finds, by trying them, the declarations that a failed case lacks, and those that a passed one needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.claims import Claims
from fmha_harness.contract.limits import refusal
from fmha_harness.oracle.problem import Problem, spell_out
from fmha_harness.oracle.subject import Subject

Passes = Callable[[Problem], bool]

_EMPTY_ROWS = "empty_rows"
_LAYOUTS = {"bhsd": "[batch, heads, seq, dim]", "bshd": "[batch, seq, heads, dim]"}


def hint_for(subject: Subject, problem: Problem, passes: Passes, *, raised: bool = False) -> str | None:
    if problem.case.epsilon == 0:
        return None
    undefined = _under(problem, [_EMPTY_ROWS], problem.claims)
    is_moot = not all(group.keys for group in problem.groups) and refusal(problem.case, undefined.claims)
    if (
        names := (_EMPTY_ROWS,)
        if raised and is_moot
        else ()
        if raised
        else _lacking(subject, problem, passes)
    ):
        meanings = [
            ALLOWANCES[n].meaning if n in ALLOWANCES else "a row that sees no key may hold anything"
            for n in names
        ]
        allows = (*problem.claims.allows, *(name for name in names if name in ALLOWANCES))
        keywords = [f"allows={allows!r}".replace("'", '"')] * (allows != problem.claims.allows)
        keywords += ['empty_rows="undefined"'] * (_EMPTY_ROWS in names)
        return (
            f"this passes if {', and if '.join(meanings)}. If that is meant, "
            f"declare @kernel({', '.join(keywords)})"
        )
    for other in _LAYOUTS.keys() - {problem.layout} if problem.layout in _LAYOUTS else ():
        if passes(spell_out(problem.case, replace(problem.claims, layouts=(other,)), problem.device)):
            return (
                f"this passes if the tensors are {_LAYOUTS[other]}. If they "
                f'are, declare @kernel(layout="{other}")'
            )
    return None


def needed_allowances(subject: Subject, problem: Problem, passes: Passes) -> list[str]:
    """Where either of two would do, the one that excuses less."""
    allows = [name for name in ALLOWANCES if name in problem.claims.allows and _matters(name, problem)]
    kept = list(allows)
    for name in reversed(allows):
        without = [other for other in kept if other != name]
        if name not in subject.needed and passes(
            _under(problem, without, replace(problem.claims, allows=()))
        ):
            kept = without
    needed = [name for name in kept if name not in subject.needed]
    subject.needed.update(needed)
    return needed


def _lacking(subject: Subject, problem: Problem, passes: Passes) -> tuple[str, ...]:
    claims = problem.claims
    offered = [_EMPTY_ROWS] * (not claims.declares(_EMPTY_ROWS))
    offered += [
        name
        for name, allowance in ALLOWANCES.items()
        if name not in claims.allows and allowance.implied_by != claims.level and _matters(name, problem)
    ]

    def suffice(names: Sequence[str], tried: Problem = problem) -> bool:
        return passes(_under(tried, names, claims))

    if not suffice(offered):
        return ()
    for name in [name for name in offered if name in ALLOWANCES]:
        controls = (problem.case._replace(**setting) for setting in ALLOWANCES[name].controls)
        control = next((case for case in controls if not subject.refusal(case)), None)
        # Where an allowance's arithmetic is exact, a kernel that does it needs nothing broader.
        if control and not suffice(
            offered[: offered.index(name)], spell_out(control, claims, problem.device)
        ):
            offered.remove(name)
            if not suffice(offered):
                return ()
    for name in reversed(offered[:]):
        if suffice(without := [other for other in offered if other != name]):
            offered = without
    return tuple(offered)


def _matters(name: str, problem: Problem) -> bool:
    terms = ALLOWANCES[name].terms(problem.arithmetic.output, problem.scale)
    return bool(terms) and ("tanh" not in terms or any(f.overrides("curvature") for f in problem.features))


def _under(problem: Problem, names: Sequence[str], claims: Claims) -> Problem:
    allows = (*claims.allows, *(name for name in names if name in ALLOWANCES))
    declared = (*claims.declared, *[(_EMPTY_ROWS, "undefined")] * (_EMPTY_ROWS in names))
    return spell_out(problem.case, replace(claims, allows=allows, declared=declared, on=()), problem.device)
