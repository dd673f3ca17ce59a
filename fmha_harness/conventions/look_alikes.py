"""Finds which size each of a kernel's parameters expects.

The first call has as many heads as KV heads, and as many queries as keys, so this calls with unequal ones.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import islice, product

from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.alignment import TOP_LEFT
from fmha_harness.conventions.draft import Convention
from fmha_harness.conventions.first_call import PLAIN
from fmha_harness.conventions.inquiry import Inquiry, lengths, ragged
from fmha_harness.conventions.plain_values import SIZES, is_defined
from fmha_harness.conventions.roles import ROLES, role_of

_MOST_TRIES = 200


def tell_sizes_apart(inquiry: Inquiry) -> None:
    queries, keys, form = inquiry.queries, inquiry.keys, inquiry.draft.form
    settings: list[Setting] = [
        lengths(queries, 2 * keys),
        *([lengths(2 * keys, keys)] if queries > 1 else []),
    ]
    if form.takes_lengths:
        settings.append(
            ragged((queries, keys + 7), (1 if form.packed else queries, keys // 2 + 1), (queries, keys))
        )
    if "kv_heads" not in form.fixed:
        settings.append(inquiry.grouped(2))
    choices = _equivalents(inquiry)
    held: list[Setting] = []
    for setting in settings if choices else ():
        for codes in islice(product(*choices.values()), _MOST_TRIES):
            passes = {name: code for name, code in zip(choices, codes, strict=True) if code}
            if all(_is_right(inquiry, one, Convention(passes=passes)) for one in (setting, *held)):
                plain = inquiry.draft.conventions[PLAIN]
                inquiry.learn(PLAIN, replace(plain, passes={**plain.passes, **passes}))
                held.append(setting)
                break


def _is_right(inquiry: Inquiry, setting: Setting, supposing: Convention) -> bool:
    verdict = inquiry.try_call(setting, supposing)
    return verdict.right or (
        verdict.answered and inquiry.try_call(setting, replace(supposing, declares=TOP_LEFT.declares)).right
    )


def _equivalents(inquiry: Inquiry) -> dict[str, list[str | None]]:
    """For each parameter in doubt, the values that are right on the plain case. None leaves it as it is."""
    choices: dict[str, list[str | None]] = {}
    passes = inquiry.draft.conventions[PLAIN].passes
    for slot in inquiry.draft.slots:
        role, code, others = role_of(slot), passes.get(slot.name), list[str]()
        if slot not in inquiry.unexplained(role):
            continue
        for sizes in SIZES.values():
            if code in sizes:
                others = [size for size in sizes if role not in ROLES or size in ROLES[role].values]
        others = [other for other in others if other != code and is_defined(other, inquiry.draft.form)]
        if right := [
            other for other in others if inquiry.try_call({}, Convention(passes={slot.name: other})).right
        ]:
            choices[slot.name] = [None, *right]
    return choices
