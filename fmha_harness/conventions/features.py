"""Finds which parameter turns each feature on.

A reading is accepted if it holds on every experiment. Where none does, but a parameter's name or its effect
shows what it is meant to be, the nearest reading is kept all the same, so that `check` meets the fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.draft import REVIEW, UNSURE, WRONG, Convention
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.plain_values import is_off
from fmha_harness.conventions.readings import (
    CAUSAL,
    MASK,
    SCALE,
    Topic,
    added_mask,
    fixed_conventions,
    other_topics,
)
from fmha_harness.conventions.roles import Slot, role_of
from fmha_harness.conventions.windows import window_topic

_CONSTANTS = {"scale": "dim**-0.5", "causal": "False"}


def find_scale_and_causal(inquiry: Inquiry) -> None:
    """These come first: the plain case may have needed either."""
    for topic, off in ((SCALE, {"scale_bmm1": None}), (CAUSAL, {"causal": False})):
        found = _find(inquiry, topic) or _find_nearly(inquiry, topic)
        if not found and (fixed := fixed_conventions(inquiry, topic)):
            _accept(inquiry, topic, fixed)
        if inquiry.try_call(off).answered:
            inquiry.plain = inquiry.case(off)
    _find_default_scale(inquiry)


def drop_unread_guesses(inquiry: Inquiry) -> None:
    """Most keywords that `**kwargs` might take, it ignores or rejects. One absurd value shows which."""

    def is_read(slot: Slot) -> bool:
        absurd = Convention(passes={slot.name: "torch.ones(7, 7, 7, device=q.device)"})
        verdict = inquiry.try_call(inquiry.examples.get("causal", {}), absurd)
        return not verdict.right and "keyword argument" not in str(verdict.raised)

    passes = inquiry.draft.passes
    slots = (s for s in inquiry.draft.slots if not s.guessed or s.name in passes or is_read(s))
    inquiry.draft = replace(inquiry.draft, slots=tuple(slots))


def find_features(inquiry: Inquiry) -> None:
    topics = [MASK, window_topic(inquiry), *other_topics()]
    for topic in [topic for topic in topics if not _find(inquiry, topic)]:
        _find_nearly(inquiry, topic)
    if both := added_mask(inquiry):
        topic, reading = both
        if _holds(inquiry, topic, reading):
            _accept(inquiry, topic, reading)
        elif _gain(inquiry, topic, reading) > 0.4:
            _accept_wrong(inquiry, topic, [reading])


def _find(inquiry: Inquiry, topic: Topic) -> bool:
    named = [slot for slot in inquiry.unexplained(topic.name) if not slot.guessed]
    for slot in named:
        if exact := next((r for r in topic.readings(inquiry, slot) if _holds(inquiry, topic, r)), None):
            return _accept(inquiry, topic, exact)
    for slot in _guessed(inquiry, topic) if not named else ():
        for reading in topic.readings(inquiry, slot):
            if _holds(inquiry, topic, reading) and _gain(inquiry, topic, reading) > 0.5:
                return _accept(inquiry, topic, reading)
    # A number with a default of its own, such as a chunk's size, may only say how the work is split.
    meant = [slot for slot in named if topic.name in _CONSTANTS or slot.required or is_off(slot)]
    return any(_insist(inquiry, topic, slot) for slot in meant)


def _find_nearly(inquiry: Inquiry, topic: Topic) -> bool:
    slots = inquiry.unexplained(topic.name)
    if topic.name in inquiry.draft.conventions:
        return False
    near = [r for slot in slots for r in topic.readings(inquiry, slot) if _gain(inquiry, topic, r) > 0.4]
    return bool(near) and _accept_wrong(inquiry, topic, near)


def _guessed(inquiry: Inquiry, topic: Topic) -> list[Slot]:
    """The keywords that `**kwargs` may take."""
    return [slot for slot in inquiry.unexplained(topic.name) if slot.guessed]


def _holds(inquiry: Inquiry, topic: Topic, reading: Convention) -> bool:
    admitted = 0
    for setting in (*topic.settings, {}):
        verdict = inquiry.try_call(setting, reading)
        if not (verdict.right or verdict.refused):
            return False
        admitted += verdict.right
    return admitted > 1


def _gain(inquiry: Inquiry, topic: Topic, reading: Convention) -> float:
    """The share of the error that the reading removes, on the first experiment that has any."""
    for setting in topic.settings:
        without = inquiry.try_call(setting)
        if without.answered and without.error > inquiry.try_call({}).error + 0.02:
            verdict = inquiry.try_call(setting, reading)
            if not verdict.refused:
                return 1 - verdict.error / without.error
    return 0


def _insist(inquiry: Inquiry, topic: Topic, slot: Slot) -> bool:
    readings = list(topic.readings(inquiry, slot))
    on = [
        [inquiry.try_call(s, r) for s in topic.settings if topic is not CAUSAL or s["causal"]]
        for r in readings
    ]
    if answering := [
        r for r, verdicts in zip(readings, on, strict=True) if any(v.answered for v in verdicts)
    ]:
        return _accept_wrong(inquiry, topic, answering)
    if topic is CAUSAL and slot.kind != "str":  # a flag has no other form, so `check` is to meet the error
        inquiry.learn(topic.name, readings[0])
        return True
    complaint = next((f" ({v.complaint})" for verdicts in on for v in verdicts if v.raised), "")
    text = f"`{slot.name}` took `{topic.name}` in no known form{complaint}, so that is not tested."
    passes = {slot.name: _CONSTANTS[topic.name]} if topic.name in _CONSTANTS else {}
    inquiry.learn(topic.name, Convention(text, UNSURE, passes))
    return False


def _accept_wrong(inquiry: Inquiry, topic: Topic, readings: list[Convention]) -> bool:
    def error(reading: Convention) -> float:
        verdicts = [inquiry.try_call(setting, reading) for setting in topic.settings]
        return round(fmean([verdict.error for verdict in verdicts if not verdict.refused] or [1]), 2)

    nearest = min(readings, key=error)
    verdicts = [(setting, inquiry.try_call(setting, nearest)) for setting in (*topic.settings, {})]
    setting = next((setting for setting, verdict in verdicts if not (verdict.right or verdict.refused)), None)
    if setting is not None:
        case = inquiry.case(setting)
        text = f"{nearest.text} That is the nearest known convention, but it fails on {case.id}."
        nearest = replace(nearest, text=text, flag=WRONG)
    return _accept(inquiry, topic, nearest)


def _accept(inquiry: Inquiry, topic: Topic, reading: Convention) -> bool:
    inquiry.learn(topic.name, reading)
    admitted: Iterator[Setting] = (
        s for s in topic.settings if not inquiry.try_call(s, compare=False).refused
    )
    inquiry.examples[topic.name] = next(admitted, topic.settings[0])
    return True


def _find_default_scale(inquiry: Inquiry) -> None:
    found = inquiry.draft.conventions.get("scale")
    if found is None:
        base_2 = [slot.name for slot in inquiry.draft.slots if role_of(slot) == "scale in base 2"]
        text = f"`{base_2[0]}` is the scale times log2(e)." if base_2 else "The scale is always dim ** -0.5."
        inquiry.learn("scale", Convention(text, is_usual=not base_2))
        return
    slot = next((slot for slot in inquiry.draft.slots if slot.name in found.passes), None)
    if slot is None or slot.default != "None" or found.flag or slot.guessed:
        return
    left_out = Convention(passes={slot.name: "None"})
    if inquiry.try_call({}, left_out).right:
        passes = {slot.name: f"None if scale == dim**-0.5 else {found.passes[slot.name]}"}
        found = Convention(
            f"{found.text} None means dim ** -0.5, and is tested too.", passes=passes, is_usual=True
        )
    elif inquiry.try_call({"scale_bmm1": 1.0}, left_out).right:
        found = replace(found, text=f"{found.text} None means 1, not dim ** -0.5.", flag=REVIEW)
    else:
        found = replace(found, text=f"{found.text} None means neither dim ** -0.5 nor 1.", flag=UNSURE)
    inquiry.learn("scale", found)
