"""The ways in which libraries take a sliding window."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fmha_harness.attention.parts import Setting, each
from fmha_harness.conventions.draft import REVIEW, Convention
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.readings import Topic, off_value, unless_off
from fmha_harness.conventions.roles import Slot, role_of

_WIDE = "queries + keys"
_COUNTS = {
    "left + 1": "counts the query's own key and those before it",
    "left": "counts the keys before the query's own",
}
_BOTH_SIDES = {"2 * left + 1": "is the whole width, around the query"}
_REACHES = {
    "right is not None and not causal": "Later keys stay visible",
    "right != left and not causal": "Without the causal mask it reaches as far ahead as back",
    "right != 0 and not causal": "It hides all later keys",
}
_ONLY_CAUSAL = {"not causal": "It counts only beside the causal mask"}


def window_topic(inquiry: Inquiry) -> Topic:
    alone = each("window", (5, 0), (5, None), (5, 5), (20, 20), (0, 0), (3, 9), (None, 4))
    causal = each("window", (5, 0), (20, None), (0, 0), (3, 9)) if "causal" in inquiry.examples else []
    settings = [s | {"causal": True} for s in causal] + [s | {"causal": False} for s in alone]
    return Topic("window", settings, lambda _, slot: _readings(inquiry, slot, settings))


def _readings(inquiry: Inquiry, slot: Slot, settings: list[Setting]) -> Iterator[Convention]:
    for found in _both_sides(inquiry, slot):
        yield found
        verdicts = (inquiry.try_call(setting, found) for setting in settings)
        if inquiry.try_call(settings[0], found).right and not any(verdict.wrong for verdict in verdicts):
            for reach in (*_REACHES, *_ONLY_CAUSAL):  # it raised on the others
                refuses = {f"window and (left is None or ({reach}))": "it raises on such a window"}
                yield replace(found, text=f"{found.text} It raises on some windows.", refuses=refuses)
    if slot.kind != "pair" and not inquiry.unexplained("window right"):
        yield from _one_number(inquiry, slot)


def _both_sides(inquiry: Inquiry, slot: Slot) -> Iterator[Convention]:
    def side(name: str, open_side: str) -> str:
        return unless_off(name, name, open_side)

    if slot.kind != "int" and (off := off_value(inquiry, slot, ("None", "(-1, -1)", f"({_WIDE},) * 2"))):
        for open_side in ("-1", "None", *([_WIDE] if off != "(-1, -1)" else [])):
            pair = f"({side('left', open_side)}, {side('right', open_side)})"
            code = pair if off == f"({open_side}, {open_side})" else unless_off("window", pair, off)
            text = f"`{slot.name}` is a window, (left, right), without the query's own key."
            yield Convention(text, passes={slot.name: code})
    other = next(iter(inquiry.unexplained("window right")), None)
    if slot.kind != "pair" and other and other.kind in (None, "int"):
        offs = [off_value(inquiry, one, ("-1", "None", _WIDE)) for one in (slot, other)]
        if offs[0] and offs[1]:
            text = f"`{slot.name}` and `{other.name}` are a window's two sides, without the query's own key."
            yield Convention(
                text, passes={slot.name: side("left", offs[0]), other.name: side("right", offs[1])}
            )


def _one_number(inquiry: Inquiry, slot: Slot) -> Iterator[Convention]:
    if not (off := off_value(inquiry, slot, ("None", "-1", "0", _WIDE))):
        return
    alone = inquiry.try_call({"causal": False}, Convention(passes={slot.name: "5"}))
    reaches = _REACHES | (_ONLY_CAUSAL if "causal" in inquiry.examples and not alone.wrong else {})
    for at, (reach, behaviour) in enumerate(reaches.items()):
        counts = _COUNTS | (_BOTH_SIDES if at == 1 else {})
        if role_of(slot) and "left" in slot.name.lower():  # the name has one meaning wherever it is used
            counts = {"left": counts["left"]}
        if slot.name == "sliding_window":  # likewise, it is Hugging Face's
            counts = {"left + 1": counts["left + 1"]}
        for count, meaning in counts.items():
            no_zero = " or left == 0" if count == "left" and off == "0" else ""
            is_visible = not inquiry.plain.causal and inquiry.queries > 1
            yield Convention(
                f"`{slot.name}` is a window that {meaning}.{f' {behaviour}.' * is_visible}",
                REVIEW * (reach in _ONLY_CAUSAL),
                passes={slot.name: f"{off} if left is None else {count}"},
                refuses={f"window and (left is None{no_zero} or ({reach}))": "its window is one number"},
            )
