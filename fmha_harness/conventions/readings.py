"""For each feature, the conventions that real libraries have. Anything else that a kernel does is a fault."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature, Role
from fmha_harness.attention.features import FEATURES, PARAMETERS
from fmha_harness.attention.parts import Setting, each
from fmha_harness.conventions.axes import described, to_theirs
from fmha_harness.conventions.draft import REVIEW, Convention
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.plain_values import OFF_BY_HEAD, OFF_NUMBERS, is_off
from fmha_harness.conventions.roles import KEY_MASK, ROLES, Slot


class Topic(NamedTuple):
    name: str
    """The contract's parameter."""
    settings: list[Setting]
    """The experiments on which a reading must hold. The first that it admits turns the feature on."""
    readings: Callable[[Inquiry, Slot], Iterable[Convention]]
    """The widest first."""


def off_value(inquiry: Inquiry, slot: Slot, values: Iterable[str]) -> str | None:
    """The first with which the function computes plain attention."""
    if slot.default and is_off(slot) and not slot.guessed and slot.name not in inquiry.draft.passes:
        return slot.default
    plain = inquiry.try_call({})
    for code in values:
        verdict = inquiry.try_call({}, Convention(passes={slot.name: code}))
        if verdict.right or (verdict.answered and verdict.error <= plain.error):
            return code
    return None


def unless_off(name: str, code: str, off: str) -> str:
    return code if (code, off) == (name, "None") else f"{off} if {name} is None else {code}"


def _scale(inquiry: Inquiry, slot: Slot) -> Iterator[Convention]:
    yield Convention(f"`{slot.name}` is the scale.", passes={slot.name: "scale"}, is_usual=True)


def _causal(inquiry: Inquiry, slot: Slot) -> Iterator[Convention]:
    if slot.kind == "str":
        code = f"'causal' if causal else {slot.default}"
        yield Convention(f'`{slot.name}="causal"` turns the causal mask on.', passes={slot.name: code})
        return
    found = Convention(
        f"`{slot.name}` turns the causal mask on.", passes={slot.name: "causal"}, is_usual=True
    )
    yield found
    if (without := inquiry.try_call({"causal": False}, found)).check:
        text = f"`{slot.name}` must be true ({without.complaint})."
        yield replace(found, text=text, declares={"always_causal": True}, is_usual=False)


_NEARLY = 0.3
_SENSES = {
    "mask": "true where a key is visible",
    "~mask": "true where a key is hidden",
    "q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)": "added to the scores",
    "torch.where(mask, 0.0, -torch.inf)": "added to the scores, in fp32",
    "mask.int()": "1 where a key is visible, and else 0",
}
_OF_KEYS = {"b k": "mask.any(2).any(1)", "b 1 1 k": "mask.any(2).any(1)[:, None, None]"}
_AXES = {"b s k": "bqk", "s k": "qk", "b k": "bk", "b 1 1 k": "bk"}
_TORCHS_MASK = "attn_mask"
"""As a boolean it is true where a key is visible. Any other sense under this name is a fault."""


def _mask(inquiry: Inquiry, slot: Slot) -> Iterator[Convention]:
    form = inquiry.draft.form
    if form.packed or not (off := off_value(inquiry, slot, (*ROLES["mask"].values, "~all_visible"))):
        return
    own = "bh s k" if form.q == "bh s d" else " ".join(a for a in "bhsk" if a in form.q or a == "k")
    is_of_keys = re.fullmatch(KEY_MASK, slot.name.lower())
    took_wider = False
    for pattern in dict.fromkeys((*(_OF_KEYS if is_of_keys else ()), own, "b h s k", *_AXES)):
        if took_wider and pattern != "b k":  # it would broadcast, and hide what is wrong with the wider mask
            continue
        verdicts = []
        for sense, meaning in _SENSES.items():
            if pattern in _OF_KEYS:
                code = re.sub(r"\bmask\b", _OF_KEYS[pattern], sense)
            else:
                code = to_theirs(
                    f"({sense})" if sense[0] == "~" and pattern != "b h s k" else sense, "bhsk", pattern
                )
            found = Convention(
                f"`{slot.name}` is a mask, {described(pattern)}, {meaning}.",
                passes={slot.name: unless_off("mask", code, off)},
                declares={"mask_axes": _AXES[pattern]} if pattern in _AXES else {},
            )
            yield found
            verdicts.append(inquiry.try_call({"mask_pattern": "random"}, found))
            if slot.name == _TORCHS_MASK and sense == "mask" and _is_inverted(inquiry, found, slot, off):
                return
        if min(verdict.error for verdict in verdicts) < _NEARLY:
            return
        took_wider = took_wider or any(verdict.answered for verdict in verdicts)


def _is_inverted(inquiry: Inquiry, found: Convention, slot: Slot, off: str) -> bool:
    inverted = replace(found, passes={slot.name: found.passes[slot.name].replace("else mask", "else ~mask")})
    if off == "None" and found.passes[slot.name] == "mask":
        inverted = replace(found, passes={slot.name: unless_off("mask", "~mask", off)})
    return inquiry.try_call({"mask_pattern": "random"}, inverted).error < _NEARLY


def _by_name(feature: Feature, inquiry: Inquiry, slot: Slot) -> Iterator[Convention]:
    name, axes = str(feature.key), feature.parameters[0].axes
    offs = OFF_BY_HEAD if axes == "h" else ("None", "no_bias") if axes else OFF_NUMBERS
    if off := off_value(inquiry, slot, offs):
        for code in (
            name,
            *([f"{name}.expand(batch, -1).contiguous()", f"{name}.view(-1, 1, 1)"] if axes == "h" else []),
        ):
            text = f"`{slot.name}` is the contract's `{name}`{'' if code == name else ', in another shape'}."
            yield Convention(text, passes={slot.name: unless_off(name, code, off)}, is_usual=code == name)


SCALE = Topic("scale", each("scale_bmm1", 0.2, 0.04), _scale)
CAUSAL = Topic("causal", each("causal", True, False), _causal)
MASK = Topic("mask", [{"mask_pattern": "random"}], _mask)


def other_topics() -> Iterator[Topic]:
    """The features that one parameter turns on, and that kernels take just as the contract does."""
    for feature in FEATURES:
        is_simple = (
            feature.role is Role.ATTENTION and len(feature.parameters) == 1 and feature.key not in ROLES
        )
        if is_simple and (settings := feature.values(Claims(features=(str(feature.key),)), False)):
            yield Topic(str(feature.key), settings[:2], partial(_by_name, feature))


def fixed_conventions(inquiry: Inquiry, topic: Topic) -> Convention | None:
    """What the function does, where no parameter chooses."""
    if topic is CAUSAL and inquiry.plain.causal:
        text = "It is always causal: no parameter turns the mask off."
        return Convention(text, REVIEW, declares={"always_causal": True})
    if topic is SCALE and inquiry.plain.scale_bmm1:
        text = "It does not scale the scores, and has no parameter for that, so Q is scaled beforehand."
        return Convention(text, REVIEW, first=("q = q * scale",))
    return None


def added_mask(inquiry: Inquiry) -> tuple[Topic, Convention] | None:
    """A parameter that is added to the scores, or takes either type, can carry a bias as well as a mask."""
    topic = next((topic for topic in other_topics() if PARAMETERS[topic.name].axes == "bhqk"), None)
    mask = inquiry.draft.conventions.get("mask")
    if not (topic and mask and mask.passes) or mask.declares or topic.name in inquiry.examples:
        return None
    [(name, code)] = mask.passes.items()
    bias = topic.name
    hidden = f"{bias}.masked_fill(~mask, -torch.inf)"
    merged = f"if {bias} is not None:\n    added = {bias} if mask is None else {hidden}"
    text = f"`{name}` also takes a bias."
    return topic, Convention(text, passes={name: "added"}, before=(f"added = {code}", merged))
