"""For each feature, the conventions that real libraries have. Anything else that a kernel does is a fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature, Role
from fmha_harness.attention.features import FEATURES, PARAMETERS
from fmha_harness.attention.parts import Setting, each
from fmha_harness.conventions.axes import described, to_theirs
from fmha_harness.conventions.draft import REVIEW, Finding
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.plain_values import OFF_BY_HEAD, OFF_NUMBERS, is_off
from fmha_harness.conventions.roles import ROLES
from fmha_harness.conventions.signature import Slot


class Topic(NamedTuple):
    name: str
    """The contract's parameter."""
    settings: list[Setting]
    """The experiments on which a reading must hold. The first that it admits turns the feature on."""
    readings: Callable[[Inquiry, Slot], Iterable[Finding]]
    """The widest first."""
    follows_rows: bool = False
    """Whether its value depends on which row is which, in a way that padding Q would spoil."""


def off_value(inquiry: Inquiry, slot: Slot, values: Iterable[str]) -> str | None:
    """The first with which the function computes plain attention."""
    if slot.default and is_off(slot) and not slot.guessed and slot.name not in inquiry.draft.passes:
        return slot.default
    plain = inquiry.try_call({})
    for code in values:
        verdict = inquiry.try_call({}, Finding(passes={slot.name: code}))
        if verdict.right or (verdict.answered and verdict.error <= plain.error):
            return code
    return None


def unless_off(name: str, code: str, off: str) -> str:
    return code if (code, off) == (name, "None") else f"{off} if {name} is None else {code}"


def _scale(inquiry: Inquiry, slot: Slot) -> Iterator[Finding]:
    yield Finding(f"`{slot.name}` is the scale.", passes={slot.name: "scale"})


def _causal(inquiry: Inquiry, slot: Slot) -> Iterator[Finding]:
    if slot.kind == "str":
        code = f"'causal' if causal else {slot.default}"
        yield Finding(f'`{slot.name}="causal"` turns the causal mask on.', passes={slot.name: code})
        return
    found = Finding(f"`{slot.name}` turns the causal mask on.", passes={slot.name: "causal"})
    yield found
    if (without := inquiry.try_call({"causal": False}, found)).raised:
        text = f"`{slot.name}` must be true ({without.complaint})."
        yield replace(found, text=text, refuses={"not causal": "it is always causal"})


_SENSES = {
    "mask": "true where a key is visible",
    "~mask": "true where a key is hidden",
    "q.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)": "added to the scores",
    "torch.where(mask, 0.0, -torch.inf)": "added to the scores, in fp32",
    "mask.int()": "1 where a key is visible, and else 0",
}
_SHARED_MASKS = {
    "b s k": {"'mask' in asked and case.num_head > 1": "its mask has no axis for heads"},
    "s k": {"'mask' in asked and case.num_head * case.batch > 1": "its mask has no axis for heads or batch"},
}


def _mask(inquiry: Inquiry, slot: Slot) -> Iterator[Finding]:
    offs = ("None", "all_visible", "~all_visible", "no_bias")
    if inquiry.draft.form.packed or not (off := off_value(inquiry, slot, offs)):
        return
    form = inquiry.draft.form
    own = "bh s k" if form.q == "bh s d" else " ".join(a for a in "bhsk" if a in form.q or a == "k")
    for pattern in dict.fromkeys((own, "b h s k", *_SHARED_MASKS)):
        answered = False
        for sense, meaning in _SENSES.items():
            code = to_theirs(
                f"({sense})" if sense[0] == "~" and pattern != "b h s k" else sense, "bhsk", pattern
            )
            found = Finding(
                f"`{slot.name}` is a mask, {described(pattern)}, {meaning}.",
                passes={slot.name: unless_off("mask", code, off)},
                refuses=_SHARED_MASKS.get(pattern, {}),
            )
            yield found
            answered = answered or inquiry.try_call({"mask_pattern": "random"}, found).answered
        if answered:  # a narrower mask would hide what it does wrong with this one
            return


def _by_name(feature: Feature, inquiry: Inquiry, slot: Slot) -> Iterator[Finding]:
    name, axes = str(feature.key), feature.parameters[0].axes
    offs = OFF_BY_HEAD if axes == "h" else ("None", "no_bias") if axes else OFF_NUMBERS
    if off := off_value(inquiry, slot, offs):
        for code in (
            name,
            *([f"{name}.expand(batch, -1).contiguous()", f"{name}.view(-1, 1, 1)"] if axes == "h" else []),
        ):
            text = f"`{slot.name}` is the contract's `{name}`{'' if code == name else ', in another shape'}."
            yield Finding(text, passes={slot.name: unless_off(name, code, off)})


SCALE = Topic("scale", each("scale_bmm1", 0.2, 0.04), _scale)
CAUSAL = Topic("causal", each("causal", True, False), _causal)
_SMALL: list[Setting] = [
    {},
    {"num_head": 1, "num_kv_heads": None},
    {"num_head": 1, "num_kv_heads": None, "batch": 1},
]
MASK = Topic("mask", [{"mask_pattern": "random"} | small for small in _SMALL], _mask)


def other_topics() -> Iterator[Topic]:
    """The features that one parameter turns on, and that kernels take just as the contract does."""
    for feature in FEATURES:
        is_simple = (
            feature.role is Role.ATTENTION and len(feature.parameters) == 1 and feature.key not in ROLES
        )
        if is_simple and (settings := feature.values(Claims(features=(str(feature.key),)), False)):
            axes = feature.parameters[0].axes
            is_number = not axes and all(type(v) in (int, float) for v in settings[0].values())
            follows_rows = not (is_number or axes in ("h", "bhqk"))
            yield Topic(str(feature.key), settings[:2], partial(_by_name, feature), follows_rows)


def fixed_conventions(inquiry: Inquiry, topic: Topic) -> Finding | None:
    """What the function does, where no parameter chooses."""
    if topic is CAUSAL and inquiry.plain.causal:
        text = "It is always causal: no parameter turns the mask off."
        return Finding(text, REVIEW, takes={"causal": "True"}, refuses={"not causal": "it is always causal"})
    if topic is SCALE and inquiry.plain.scale_bmm1:
        text = "It does not scale the scores, and has no parameter for that, so Q is scaled beforehand."
        return Finding(text, REVIEW, first=("q = q * scale",))
    return None


def added_mask(inquiry: Inquiry) -> tuple[Topic, Finding] | None:
    """A parameter that is added to the scores, or takes either type, can carry a bias as well as a mask."""
    topic = next((topic for topic in other_topics() if PARAMETERS[topic.name].axes == "bhqk"), None)
    mask = inquiry.draft.findings.get("mask")
    if not (topic and mask and mask.passes) or mask.flag or mask.refuses or topic.name in inquiry.examples:
        return None
    [(name, code)] = mask.passes.items()
    bias = topic.name
    hidden = f"{bias}.masked_fill(~mask, -torch.inf)"
    merged = f"if {bias} is not None:\n    added = {bias} if mask is None else {hidden}"
    text = f"`{name}` also takes a bias."
    return topic, Finding(text, passes={name: "added"}, before=(f"added = {code}", merged))
