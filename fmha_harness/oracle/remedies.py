"""Finds, by trying them, the declarations that a failing kernel lacks, and those that a passing one needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.claims import ASSUMPTIONS, Claims
from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.parts import Setting, each, shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.limits import refusal
from fmha_harness.errors import CaseError
from fmha_harness.oracle.problem import Problem, resolve_case
from fmha_harness.oracle.subject import Subject

Passes = Callable[..., bool | None]
"""Of a problem, and with `only_failed_probe` of just that probe. None where the kernel raised."""

_EMPTY_ROWS, _FINITE_PADDING = "empty_rows", "finite_padding"
_DECLARED = dict(ASSUMPTIONS[name] for name in (_EMPTY_ROWS, _FINITE_PADDING))
_MEANINGS = {
    _EMPTY_ROWS: "a row that sees no key may hold anything",
    _FINITE_PADDING: "the unused slots of a cache are finite",
    **{name: allowance.meaning for name, allowance in ALLOWANCES.items()},
}
_FIRST_CONFIRMATIONS, _LATER_CONFIRMATIONS = 8, 2
"""A fault that comes and goes fits n confirmations by luck less than once in 4^n times."""
_OF_A_CORRECT_KERNEL = 0.9
"""Above its usual margins. A kernel that a declaration brings only just under 1 has another fault."""
_LAYOUTS = {"bhsd": "[batch, heads, seq, dim]", "bshd": "[batch, seq, heads, dim]"}
_SIDES = (4, 2, 16, 64)
_KEPT = "precision head_dim head_dim_v num_head num_kv_heads causal tokens_per_block force_cpu torch_device"
_KEPT += " assume skipped_probes autotune"


class Hint(NamedTuple):
    text: str
    keywords: dict[str, Any]
    """Those of `@kernel` that the text proposes."""
    assumptions: Sequence[str]
    """The same, as values of `-x-assume`."""


def hint_for(subject: Subject, problem: Problem, passes: Passes, *, raised: bool = False) -> Hint | None:
    if problem.case.epsilon == 0:
        return None
    names = _lacking(subject, problem, passes, raised)
    suited = [name for name in names if _suits_type(name, problem)]
    if suited and _is_confirmed(subject, problem, _under(problem, suited, problem.claims), passes):
        subject.lacking = names
        return _hint(subject, suited)
    for other in _LAYOUTS.keys() - {problem.layout} if problem.layout in _LAYOUTS else ():
        moved = resolve_case(problem.case, replace(problem.claims, layouts=(other,)), problem.device)
        if _passes_in_layout(other, subject, problem, passes) and _is_confirmed(
            subject, problem, moved, passes
        ):
            line = f'@kernel(layout="{other}")'
            text = f"this passes if the tensors are {_LAYOUTS[other]}. If they are, declare {line}"
            return Hint(text, {"layout": other}, [other])
    return None


class Proposal(NamedTuple):
    """What a hint proposes, for `@kernel` or for `assert_attention`."""

    keywords: dict[str, Any]
    meaning: str

    @property
    def code(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.keywords.items()).replace("'", '"')


def propose(names: Sequence[str], allowed: tuple[str, ...]) -> Proposal:
    """The allowances that are `allowed` already stay in the list."""
    allows = (*allowed, *(name for name in names if name in ALLOWANCES))
    keywords: dict[str, Any] = {"allows": allows} if allows != allowed else {}
    keywords |= {name: value for name, value in _DECLARED.items() if name in names}
    return Proposal(keywords, ", and if ".join(_MEANINGS[name] for name in names))


def _hint(subject: Subject, names: Sequence[str]) -> Hint:
    proposal = propose(names, subject.claims.allows)
    advice = f"If that is meant, declare @kernel({proposal.code})"
    text = f"this failure and similar ones disappear if {proposal.meaning}. {advice}"
    return Hint(text, proposal.keywords, names)


def _is_confirmed(subject: Subject, failing: Problem, excused: Problem, passes: Passes) -> bool:
    """The failure must come each time without the declaration, and with it under no seed."""
    is_skipped = bool(refusal(excused.case, excused.claims))
    rounds = _LATER_CONFIRMATIONS if subject.has_confirmed_hint else _FIRST_CONFIRMATIONS
    again = partial(passes, only_failed_probe=True)
    reseeded = (
        replace(excused, case=excused.case._replace(seed=(excused.case.seed or 0) ^ n)) for n in range(rounds)
    )
    is_confirmed = all(
        not again(failing) and (is_skipped or again(other, most_margin=_OF_A_CORRECT_KERNEL))
        for other in reseeded
    )
    subject.has_confirmed_hint |= is_confirmed
    return is_confirmed


def _passes_in_layout(layout: str, subject: Subject, problem: Problem, passes: Passes) -> bool:
    """Tensors of the wrong shape can crash native code, so a harmless call must first give cause to try."""

    def holds(case: FmhaArgs, layout: str) -> bool:
        return bool(passes(resolve_case(case, replace(problem.claims, layouts=(layout,)), problem.device)))

    # These have the same shapes in either layout.
    squares = (
        _kept(subject, problem.case) | shape(n, n) | {"num_head": n, "num_kv_heads": None} for n in _SIDES
    )
    if square := _first_taken(subject, squares):
        has_cause = holds(square, layout)
    else:
        has_cause = not holds(
            next(_discriminating_cases(subject, problem.case), problem.case), problem.layout
        )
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
    offered = [name for name in _DECLARED if not claims.declares(name)]
    offered += [n for n, a in ALLOWANCES.items() if n not in claims.allows and a.implied_by != claims.level]

    def excuse(names: Sequence[str], failure: Problem) -> bool:
        under = _under(failure, names, claims)
        has_empty = not all(group.keys for group in failure.groups) and not failure.case.backward
        if has_empty and refusal(under.case, under.claims):
            return _passes_with_keys(under, passes)
        return not (raised and failure is problem) and bool(passes(under))

    if subject.lacking and excuse(subject.lacking, problem):
        return subject.lacking
    if not excuse(offered, problem):
        return []
    if subject.discriminating_failures is None:
        telling = (
            resolve_case(case, subject.claims, problem.device)
            for case in _discriminating_cases(subject, problem.case)
        )
        subject.discriminating_failures = [other for other in telling if passes(other) is False]
    failures = [problem, *subject.discriminating_failures]
    if not all(excuse(offered, failure) for failure in failures[1:]):  # no allowance would make it right
        return next(([name] for name in _DECLARED if name in offered and excuse([name], problem)), [])
    for name in reversed(offered[:]):
        without = [other for other in offered if other != name]
        touched = (failure for failure in failures if _matters(name, failure))
        if name not in subject.lacking and all(excuse(without, failure) for failure in touched):
            offered = without
    return offered


def _passes_with_keys(problem: Problem, passes: Passes) -> bool:
    """A declaration that skips a batch with an empty sequence explains no fault in its other sequences."""
    case = problem.case
    if not (case.kv_lens and any(case.kv_lens)):
        return True
    filled = case._replace(kv_lens=tuple(keys or max(case.kv_lens) for keys in case.kv_lens))
    return bool(
        refusal(filled, problem.claims) or passes(resolve_case(filled, problem.claims, problem.device))
    )


def _discriminating_cases(subject: Subject, case: FmhaArgs) -> Iterator[FmhaArgs]:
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
        (short, [{"num_head": 8, "num_kv_heads": None, "head_dim": 64, "head_dim_v": None}]),  # shows a bias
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
    if name not in ALLOWANCES:
        return name == _EMPTY_ROWS or any(feature.overrides("cache") for feature in problem.features)
    terms = ALLOWANCES[name].terms(problem.arithmetic.output, problem.scale)
    return bool(terms) and ("tanh" not in terms or any(f.overrides("curvature") for f in problem.features))


def _suits_type(name: str, problem: Problem) -> bool:
    return name not in ALLOWANCES or problem.format.bits in ALLOWANCES[name].suggested_for


def can_apply(name: str, problem: Problem) -> bool:
    """Whether a declaration could be the reason for a failure of this problem."""
    return _suits_type(name, problem) and _matters(name, problem)


def _under(problem: Problem, names: Sequence[str], claims: Claims) -> Problem:
    return resolve_case(problem.case, replace(claims.assuming(names), on=()), problem.device)
