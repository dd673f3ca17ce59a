"""Finds, by trying them, the declarations that a failing kernel lacks, and those that a passing one needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.parts import Setting, each, shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.limits import refusal
from fmha_harness.errors import CaseError
from fmha_harness.oracle.problem import Problem, spell_out
from fmha_harness.oracle.subject import Subject

Passes = Callable[[Problem], bool | None]
"""None where the kernel raised."""

_EMPTY_ROWS = "empty_rows"
_MEANINGS = {_EMPTY_ROWS: "a row that sees no key may hold anything"}
_MEANINGS |= {name: allowance.meaning for name, allowance in ALLOWANCES.items()}
_LAYOUTS = {"bhsd": "[batch, heads, seq, dim]", "bshd": "[batch, seq, heads, dim]"}
_SIDES = (4, 2, 16, 64)
_KEPT = "precision head_dim head_dim_v num_head num_kv_heads causal tokens_per_block force_cpu torch_device"


def hint_for(subject: Subject, problem: Problem, passes: Passes, *, raised: bool = False) -> str | None:
    if problem.case.epsilon == 0:
        return None
    if names := _lacking(subject, problem, passes, raised):
        declared = subject.claims.allows
        allows = (*declared, *(name for name in names if name in ALLOWANCES))
        keywords = [f"allows={allows!r}".replace("'", '"')] * (allows != declared)
        keywords += ['empty_rows="undefined"'] * (_EMPTY_ROWS in names)
        meanings = ", and if ".join(_MEANINGS[name] for name in names)
        return (
            f"this and like failures pass if {meanings}. If that is meant, "
            f"declare @kernel({', '.join(keywords)})"
        )
    for other in _LAYOUTS.keys() - {problem.layout} if problem.layout in _LAYOUTS else ():
        if _passes_in_layout(other, subject, problem, passes):
            line = f'@kernel(layout="{other}")'
            return f"this passes if the tensors are {_LAYOUTS[other]}. If they are, declare {line}"
    return None


def _passes_in_layout(layout: str, subject: Subject, problem: Problem, passes: Passes) -> bool:
    """Tensors of the wrong shape can crash native code, so a harmless call must first give cause to try."""

    def holds(case: FmhaArgs, layout: str) -> bool:
        return bool(passes(spell_out(case, replace(problem.claims, layouts=(layout,)), problem.device)))

    # These have the same shapes in either layout.
    squares = (
        _kept(subject, problem.case) | shape(n, n) | {"num_head": n, "num_kv_heads": None} for n in _SIDES
    )
    if square := _first_taken(subject, squares):
        has_cause = holds(square, layout)
    else:
        has_cause = not holds(next(_telling(subject, problem.case), problem.case), problem.layout)
    return has_cause and holds(problem.case, layout)


def needed_allowances(subject: Subject, problem: Problem, passes: Passes) -> list[str]:
    """Where either of two would do, the one that excuses less."""
    bare = replace(problem.claims, allows=())
    kept = [name for name in ALLOWANCES if name in problem.claims.allows and _matters(name, problem)]
    for name in reversed(kept[:]):
        without = [other for other in kept if other != name]
        if name not in subject.needed and passes(_under(problem, without, bare)):
            kept = without
    needed = [name for name in kept if name not in subject.needed]
    subject.needed.update(needed)
    return needed


def _lacking(subject: Subject, problem: Problem, passes: Passes, raised: bool) -> list[str]:
    """One failure can be excused in several ways, so the answer must also fit the kernel's other failures."""
    claims = problem.claims
    offered = [_EMPTY_ROWS] * (not claims.declares(_EMPTY_ROWS))
    offered += [n for n, a in ALLOWANCES.items() if n not in claims.allows and a.implied_by != claims.level]

    def excuse(names: Sequence[str], failure: Problem) -> bool:
        under = _under(failure, names, claims)
        is_moot = not all(group.keys for group in failure.groups) and not failure.case.backward
        return bool(is_moot and refusal(under.case, under.claims)) or (
            not (raised and failure is problem) and bool(passes(under))
        )

    if subject.lacking and excuse(subject.lacking, problem):
        return subject.lacking
    if not excuse(offered, problem):
        return []
    if subject.telling_failures is None:
        telling = (
            spell_out(case, subject.claims, problem.device) for case in _telling(subject, problem.case)
        )
        subject.telling_failures = [other for other in telling if passes(other) is False]
    failures = [problem, *subject.telling_failures]
    if not all(excuse(offered, failure) for failure in failures[1:]):  # no allowance would make it right
        return [_EMPTY_ROWS] if _EMPTY_ROWS in offered and excuse([_EMPTY_ROWS], problem) else []
    for name in reversed(offered[:]):
        without = [other for other in offered if other != name]
        touched = (failure for failure in failures if name == _EMPTY_ROWS or _matters(name, failure))
        if name not in subject.lacking and all(excuse(without, failure) for failure in touched):
            offered = without
    subject.lacking = offered
    return offered


def _telling(subject: Subject, case: FmhaArgs) -> Iterator[FmhaArgs]:
    """Small cases like this one, which between them tell the allowances apart."""
    claims, kept = subject.claims, _kept(subject, case)
    short = [shape(17, 70, 4), shape(1, 70, 4), shape(128, 128)]
    exact_root: list[Setting] = [
        {"scale_bmm1": 0.25},
        *({"head_dim": d, "head_dim_v": None} for d in (16, 256)),
    ]
    curved = [feature.choices(claims, False)[-1:] for feature in FEATURES if feature.overrides("curvature")]
    ways: list[tuple[list[Setting], list[Setting]]] = [
        *((short, [setting]) for setting in each("precision", *claims.precisions[:3])),
        (short, exact_root),
        *((short, settings) for settings in curved),
        ([shape(4, 1100), shape(1, 1100, 4), shape(1024, 1024)], [{}]),
        ([shape(9, 3, causal=True), shape(9, 70, mask_pattern="empty_rows"), shape(1, 0)], [{}]),
    ]
    for shapes, settings in ways:
        if other := _first_taken(subject, (kept | size | setting for setting in settings for size in shapes)):
            yield other


def _kept(subject: Subject, case: FmhaArgs) -> Setting:
    kept = {name: getattr(case, name) for name in _KEPT.split()}
    return kept | {"save_softmax": "return_lse" in subject.claims.features}


def _first_taken(subject: Subject, settings: Iterator[Setting]) -> FmhaArgs | None:
    for fields in settings:
        with suppress(CaseError):
            if not subject.refusal(case := FmhaArgs(**fields)):
                return case
    return None


def _matters(name: str, problem: Problem) -> bool:
    terms = ALLOWANCES[name].terms(problem.arithmetic.output, problem.scale)
    return bool(terms) and ("tanh" not in terms or any(f.overrides("curvature") for f in problem.features))


def _under(problem: Problem, names: Sequence[str], claims: Claims) -> Problem:
    allows = (*claims.allows, *(name for name in names if name in ALLOWANCES))
    declared = (*claims.declared, *[(_EMPTY_ROWS, "undefined")] * (_EMPTY_ROWS in names))
    return spell_out(problem.case, replace(claims, allows=allows, declared=declared, on=()), problem.device)
