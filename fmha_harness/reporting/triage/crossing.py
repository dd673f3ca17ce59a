"""New cases on both sides of a condition, made by giving a case one aspect of another."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.parts import Setting
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError
from fmha_harness.reporting.triage.atoms import Atom

_LENGTHS = ("seq_len", "min_seq_len", "seq_len_q", "q_lens", "kv_lens", "fix_s")
_ASPECTS = (
    *(
        tuple(feature.off)
        for feature in FEATURES
        if feature.fields and feature.role in (Role.ATTENTION, Role.BINARY)
    ),
    _LENGTHS,
    (*_LENGTHS, "batch", "layout", "tokens_per_block"),
    ("batch",),
    ("num_head", "num_kv_heads"),
    ("head_dim", "head_dim_v"),
)
_PAIRS = 48


def sides(
    atoms: Sequence[Atom],
    cap: int,
    failed: Sequence[FmhaArgs],
    passed: Sequence[FmhaArgs],
    draw: random.Random,
) -> list[list[FmhaArgs]]:
    """Lists of cases, each of which puts one question: does a failure survive the change of this aspect, does
    a pass fail once it meets the condition, and does a failure pass once it misses this test?"""
    questions: defaultdict[object, list[FmhaArgs]] = defaultdict(list)

    def missed(case: FmhaArgs) -> list[int]:
        return [at for at, atom in enumerate(atoms) if not atom.holds(case, cap)]

    for _ in range(_PAIRS):
        failure, success = draw.choice(failed), draw.choice(passed)
        for aspect, case in _changed(failure, success):
            if len(misses := missed(case)) < 2:
                questions[(0, *misses) if misses else (2, aspect)].append(case)
        for aspect, case in _changed(success, failure):
            if not missed(case):
                questions[1, aspect].append(case)
    return [questions[question] for question in sorted(questions, key=str)]


def _changed(case: FmhaArgs, donor: FmhaArgs) -> Iterator[tuple[str, FmhaArgs]]:
    settings: list[Setting] = [{name: getattr(donor, name) for name in aspect} for aspect in _ASPECTS]
    for setting in settings:
        yield from _with(case, setting)
        # In a full grid every cross has been run already, but not with another number of heads.
        for _, crossed in _with(case, setting) if setting.keys() != {"batch"} else ():
            yield from ((min(setting), other) for _, other in _with(crossed, _other_heads(crossed)))


def _other_heads(case: FmhaArgs) -> Setting:
    return {"num_head": case.num_head * 3, "num_kv_heads": case.num_kv_heads and case.num_kv_heads * 3}


def _with(case: FmhaArgs, setting: Setting) -> Iterator[tuple[str, FmhaArgs]]:
    with suppress(CaseError):
        if (changed := case._replace(**setting)) != case:
            yield min(setting), changed
