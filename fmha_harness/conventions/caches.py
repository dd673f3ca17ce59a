"""What the function does with a cache: an append, its slots, quantized formats and their scales."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from fmha_harness.attention.features.cache_scales import KV_SCALES
from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.axes import to_theirs
from fmha_harness.conventions.draft import UNSURE, WRONG, Convention
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.readings import unless_off
from fmha_harness.conventions.roles import Slot, role_of

_IS_CACHE = re.compile("cache|page|pool|buffer", re.IGNORECASE)
_APPEND: Setting = {"append": True}
_NEAREST = " That is the nearest known convention, but it fails."
_HELPS = 0.8
"""A wrong reading is kept, for `check` to meet the fault, if it leaves less than this share of the error."""


def with_new_rows(slots: Sequence[Slot]) -> list[Slot]:
    """Beside a `key_cache`, a `key` holds the keys to append."""
    cached = {role_of(slot) for slot in slots if _IS_CACHE.search(slot.name)} & {"k", "v"}
    return [
        replace(slot, role=f"{role_of(slot)}_new")
        if role_of(slot) in cached and not _IS_CACHE.search(slot.name)
        else slot
        for slot in slots
    ]


def find_append(inquiry: Inquiry) -> None:
    draft, form = inquiry.draft, inquiry.draft.form
    new = _pairs(inquiry, "new")
    if not new:
        return
    (k, v), slots = new[0], inquiry.unexplained("slot_mapping")[:1]
    text = f"`{k.name}` and `{v.name}` are appended to the cache" + "".join(f", at `{s.name}`" for s in slots)
    is_copied = any(
        re.search(r"contiguous|reshape|stack|cat\b", draft.passes[name]) for name in draft.tensors[1:]
    )
    if form.appends:
        inquiry.learn("append", Convention(f"{text}."))
        inquiry.examples["k_new"] = {}
    elif is_copied or draft.arrays != "torch" or not (form.paged or form.padded):
        inquiry.learn(
            "append", Convention(f"`{k.name}` is not tested: no write to the cache would show.", UNSURE)
        )
    elif _accept(inquiry, "append", _APPEND, list(_appends(inquiry, text, (k, v), slots))):
        inquiry.examples["k_new"] = _APPEND


def _appends(inquiry: Inquiry, text: str, new: Sequence[Slot], slots: list[Slot]) -> Iterator[Convention]:
    form = inquiry.draft.form
    queries = "cu_seqlens_q.diff()" if form.packed else f"q.shape[{form.q_order.index('s')}]"
    takes: dict[str, str | None] = dict.fromkeys(
        ["k_new", "v_new", *(["slot_mapping"] if slots else [])], "None"
    )
    for is_counted, codes in product(
        (bool(slots), not slots), zip(*map(form.new_rows, ("k_new", "v_new")), strict=True)
    ):
        passes = {slot.name: unless_off("k_new", code, "None") for slot, code in zip(new, codes, strict=True)}
        step = f"if k_new is not None:\n    kv_lens = kv_lens {'-' if slots else '+'} {queries}"
        yield Convention(
            f"{text}. The lengths {'count' if is_counted else 'do not count'} them.",
            passes=passes | {slot.name: "slot_mapping" for slot in slots},
            takes=takes,
            first=() if is_counted == bool(slots) else (step,),
        )


def find_cache_formats(inquiry: Inquiry) -> None:
    """The finest scales are tried first, since a kernel that takes them may take a single one too."""
    scales, blocks = _pairs(inquiry, "scale"), _pairs(inquiry, "block_scales")[:1]
    half = [name for name in inquiry.draft.declares["precisions"] if name != "fp32"]
    if not (half and (scales or blocks)) or inquiry.draft.arrays != "torch":
        return
    plain = inquiry.plain
    size = {"head_dim": 64, "head_dim_v": None} if blocks and plain.head_dim % 64 else {}
    names = [*(["nvfp4", "nvfp4_swizzled"] if blocks and scales else []), *(["mxfp4"] if blocks else [])]
    names += ["e4m3", "int8"] if scales else []
    settings = {name: {"precision": half[0], "kv_precision": name} | size for name in names}
    if not inquiry.draft.form.paged:
        settings.pop("nvfp4_swizzled", None)
    pairs: Sequence[tuple[Slot, Slot] | None] = scales if scales else (None,)
    readings = [reading for pair in pairs for reading in _scalings(inquiry, pair, blocks)]
    holding = (
        n for n, setting in settings.items() if any(inquiry.try_call(setting, r).right for r in readings)
    )
    first = next(holding, None) or plain.kv_precision or names[0]
    if not _accept(inquiry, "cache formats", settings[first], readings):
        return
    # An append need not write all that the attention could read.
    appended = inquiry.examples.get("k_new", {})
    taken = [n for n, setting in settings.items() if n == first or inquiry.try_call(setting | appended).right]
    found = inquiry.draft.conventions["cache formats"]
    declares: dict[str, Any] = {**found.declares, "kv_precisions": tuple(taken)}
    declares |= {"always_quantized": True, "precisions": tuple(half)} if plain.kv_precision else {}
    text = f"The cache may be {' or '.join(taken)}. {found.text}".strip()
    inquiry.learn("cache formats", replace(found, text=text, declares=declares))


def _scalings(
    inquiry: Inquiry, scales: tuple[Slot, Slot] | None, blocks: list[tuple[Slot, Slot]]
) -> Iterator[Convention]:
    draft, form = inquiry.draft, inquiry.draft.form

    def as_cache(code: str) -> str:
        return to_theirs(code, form.k_order, form.k, copy=draft.copies)

    def passed(pair: tuple[Slot, Slot], part: str, code: str) -> dict[str, str]:
        """`code` has {} for the contract's name. Without quantizing, the parameter gets what it had."""
        codes = {}
        for slot, name in zip(pair, (f"k_{part}", f"v_{part}"), strict=True):
            plain = re.sub(r"\b[kv]_scale\b", "1.0", draft.passes.get(slot.name, slot.default or "None"))
            off = "k.dtype == q.dtype" if part == "scale" else f"{name} is None"
            codes[slot.name] = f"{plain} if {off} else {code.format(name)}"
        return codes

    of_blocks = {
        n: code for pair in blocks for n, code in passed(pair, "block_scales", as_cache("{}")).items()
    }
    if not scales:
        yield Convention(passes=of_blocks)
        return
    codes = {
        "token": [f"{as_cache('{}[..., None]')}{end}" for end in ("[..., 0]", "")]
        if form.k.endswith(" d")
        else [],
        "batch_head": ["{}"],
        "head": ["{}"],
        "tensor": ["{}", "torch.full((1,), {}, device=q.device)"],
    }
    for kind, code in [(name, form) for name, forms in codes.items() for form in forms]:
        text = f"`{scales[0].name}` and `{scales[1].name}` are each {KV_SCALES[kind]}."
        yield Convention(text, passes=passed(scales, "scale", code) | of_blocks, declares={"kv_scales": kind})


def try_dummies(inquiry: Inquiry) -> None:
    """A `slot_mapping` is how engines mark them."""
    has_slots = "slot_mapping" in inquiry.draft.passes.values()
    if has_slots and inquiry.try_call(inquiry.examples.get("k_new", {}) | {"dummies": 3}).right:
        text = "A batch may end in dummy sequences, with slots of -1."
        inquiry.learn("dummies", Convention(text, declares={"padded_batches": True}))


def _pairs(inquiry: Inquiry, part: str) -> list[tuple[Slot, Slot]]:
    return list(zip(inquiry.unexplained(f"k_{part}"), inquiry.unexplained(f"v_{part}"), strict=False))


def _accept(inquiry: Inquiry, topic: str, setting: Setting, readings: list[Convention]) -> bool:
    """The first that is right, or else the nearest, if it helps."""
    errors = []
    for reading in readings:
        if (verdict := inquiry.try_call(setting, reading)).right:
            inquiry.learn(topic, reading)
            return True
        errors.append(verdict.error)
    without = 1.0 if inquiry.plain.kv_precision else inquiry.try_call(setting).error
    if min(errors) < _HELPS * without:
        nearest = readings[errors.index(min(errors))]
        inquiry.learn(topic, replace(nearest, text=nearest.text + _NEAREST, flag=WRONG))
        return True
    names = ", ".join(f"`{name}`" for name in readings[0].passes)
    inquiry.learn(topic, Convention(f"{names} fit no known convention, and are not tested.", UNSURE))
    return False
