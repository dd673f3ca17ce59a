"""The whole inquiry into one function, from its signature to the conventions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.conventions.alignment import find_alignment
from fmha_harness.conventions.axes import described
from fmha_harness.conventions.bench import Bench, StrayAccess
from fmha_harness.conventions.caches import find_append, find_cache_formats, try_dummies, with_new_rows
from fmha_harness.conventions.combinations import try_empty_rows, try_pairs
from fmha_harness.conventions.draft import UNSURE, WRONG, Convention, Draft
from fmha_harness.conventions.features import drop_unread_guesses, find_features, find_scale_and_causal
from fmha_harness.conventions.first_call import PLAIN, Attempt, first_call, lacking_attribute
from fmha_harness.conventions.heads import find_head_order
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.loading import is_name
from fmha_harness.conventions.look_alikes import tell_sizes_apart
from fmha_harness.conventions.lse import find_lse
from fmha_harness.conventions.memory import hand_over_buffer, try_gradients, try_padded_cache, try_views
from fmha_harness.conventions.readings import other_topics
from fmha_harness.conventions.roles import Slot, role_of
from fmha_harness.conventions.rounding import find_allowances
from fmha_harness.conventions.signature import signature_of
from fmha_harness.conventions.types import find_types
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.python.options import SIMULATOR
from fmha_harness.oracle.subject import Subject

_STEPS = (
    try_padded_cache,
    find_scale_and_causal,
    drop_unread_guesses,
    tell_sizes_apart,
    find_features,
    find_lse,
    find_head_order,
    find_alignment,
    try_pairs,
    find_types,
    try_empty_rows,
    hand_over_buffer,
    try_views,
    find_append,
    find_cache_formats,
    try_dummies,
    try_gradients,
    find_allowances,
)
_MOST_ATTRIBUTES = 24
_MOST_WRONG = 3
"""One fault shows in many experiments."""
_GROUPS = "num_key_value_groups"
"""transformers looks for it with `hasattr`, so no error would show that it is wanted."""
_OTHER_SPELLINGS = ("sliding_window", "window_size", "window_left", "attention_mask")


def study(function: Callable[..., Any], bench: Bench, device: str | None = None) -> Draft:
    return study_from(first_attention(function, bench, device), bench)


def first_attention(function: Callable[..., Any], bench: Bench, device: str | None) -> Attempt:
    return _first_on_any_device(bench, _slots(function), device)


def study_from(first: Attempt, bench: Bench) -> Draft:
    inquiry = Inquiry(bench, first.draft, first.case)
    _describe_call(inquiry, first)
    for step in _STEPS:
        step(inquiry)
    _describe_rest(inquiry)
    return inquiry.draft


def notes(draft: Draft) -> list[str]:
    """The conventions in words, with those that need a look last."""
    conventions = sorted(
        draft.conventions.values(), key=lambda convention: (convention.flag == WRONG, convention.flag)
    )
    echoes = [convention for convention in conventions if convention.flag == WRONG][_MOST_WRONG:]
    conventions = [convention for convention in conventions if convention not in echoes]
    return [f"{f.flag}: {f.text}" if f.flag else f.text for f in conventions if f.text]


def brief_notes(draft: Draft) -> list[str]:
    """Those that the contract would not lead one to expect. What is wrong is for the search to report."""
    unusual = [f for f in draft.conventions.values() if not f.is_usual and (f.flag != WRONG or f.passes)]
    return [f.text.partition(" That is the nearest")[0].rstrip(".") + "." for f in unusual if f.text]


def untested(draft: Draft) -> list[str]:
    passes = draft.passes
    return [s.name for s in draft.slots if s.name not in passes and not s.guessed and role_of(s) != "owner"]


def meant_for(draft: Draft) -> list[str]:
    roles = {role_of(slot) for slot in draft.slots if slot.name in draft.passes}
    is_meant = {
        "equal_lengths": "offset" in roles,
        "group_sizes": draft.form.grouped or bool(roles & {"grouping", "group", "kv_heads"}),
    }
    return [keyword for keyword in is_meant if is_meant[keyword]]


def _slots(function: Callable[..., Any]) -> tuple[Slot, ...]:
    signature = signature_of(function)
    slots = with_new_rows(signature.slots)
    slots += [Slot(f"{slot.name}.{_GROUPS}") for slot in signature.slots if role_of(slot) == "owner"]
    if signature.open_ended:
        features = (
            "scale",
            "causal",
            "mask",
            "window",
            "return_lse",
            *(topic.name for topic in other_topics()),
        )
        names = [*(n for f in features for n in (f, *PARAMETERS[f].spellings)), *_OTHER_SPELLINGS]
        guesses = (Slot(name, False, "None", by_keyword=True, guessed=True) for name in names)
        slots += [guess for guess in guesses if role_of(guess) not in map(role_of, signature.slots)]
    return tuple(slots)


def _first_on_any_device(bench: Bench, slots: tuple[Slot, ...], device: str | None) -> Attempt:
    bench.is_simulated &= device in (None, "cuda", SIMULATOR)
    device = "cpu" if bench.is_simulated else device
    usual = Subject(lambda q, k, v: None).device(FmhaArgs(torch_device=device))
    failed = []
    for bench.device in dict.fromkeys([usual] if device else [usual, torch.device("cpu")]):
        first = _first_with_attributes(bench, slots)
        is_named = all(role_of(slot) for slot in first.draft.slots if slot.required)
        if first.verdict.raised and not device and bench.try_simulator(first.verdict.complaint):
            return _first_on_any_device(bench, slots, "cuda")
        is_plainest = first.draft.form.layout != "paged" and isinstance(first.verdict.raised, StrayAccess)
        if first.near or ((first.verdict.answered or is_plainest) and is_named):
            if device or bench.device != usual:
                where, name = ("simulated GPU", "cuda") if bench.is_simulated else (bench.device.type,) * 2
                found = Convention(f"It ran on the {where}.", declares={"devices": name}, is_usual=True)
                first = first._replace(draft=first.draft.knowing("device", found))
            return first
        failed.append(first)
    verdict, passes = failed[0].verdict, failed[0].draft.passes
    how = f"raised: {verdict.complaint}" if verdict.raised else verdict.died or "returned something else"
    names = [
        f"`{s.name}`"
        for s in slots
        if s.required and not role_of(s) and s.name not in failed[0].draft.tensors
    ]
    if hasattr(verdict.raised, "error_message"):  # an error of Triton's compiler
        raise HarnessError(
            f"Triton's compiler refused it in every call that came so far: {verdict.complaint}"
        )
    unknown = f"These names are not known: {', '.join(names)}. " if names else ""
    raise HarnessError(
        f"no call of the kernel, of {bench.calls} tried, gave attention. "
        f"The one that came furthest {how}. It had "
        f"{', '.join(f'{name}={code}' for name, code in passes.items())}. "
        f"{unknown}Give defaults to the parameters that are special to it, "
        "or write the wrapper by hand: see docs/contract.md"
    )


def _first_with_attributes(bench: Bench, slots: tuple[Slot, ...]) -> Attempt:
    owner = next((slot.name for slot in slots if role_of(slot) == "owner"), None)
    for _ in range(_MOST_ATTRIBUTES):
        first = first_call(bench, slots)
        if not (owner and is_name(attribute := lacking_attribute(first))):
            break
        slots = (*slots, Slot(f"{owner}.{attribute}"))
    return first


def _describe_call(inquiry: Inquiry, first: Attempt) -> None:
    draft, form = inquiry.draft, inquiry.draft.form
    *others, last = (f"`{name}`" for name in draft.tensors)
    joined = "side by side in the last axis" if draft.joint is None else f"stacked at axis {draft.joint}"
    tensors = {
        3: f"The tensors go to {', '.join(others)} and {last}.",
        2: f"Q is {''.join(others)}, and {last} holds K and V, {joined}.",
        1: f"{last} holds Q, K and V, {joined}.",
    }
    is_obvious = [role_of(slot) for slot in draft.slots if slot.name in draft.tensors] == ["q", "k", "v"]
    text = f"{form.describe()}." if is_obvious else f"{tensors[len(draft.tensors)]} {form.describe()}."
    if draft.arrays != "torch":
        text += f" They are arrays of {draft.arrays}."
    if draft.output.pattern != form.q:
        text += f" The output is {described(draft.output.pattern)}."
    inquiry.learn(PLAIN, replace(draft.conventions[PLAIN], text=text))
    if not first.verdict.right:
        text = f"No call gave plain attention. This one came nearest, but fails on {inquiry.case({}).id}."
        inquiry.learn("first call", Convention(text, WRONG))


def _describe_rest(inquiry: Inquiry) -> None:
    passes, slots = inquiry.draft.passes, inquiry.draft.slots
    if owner := next((slot.name for slot in slots if role_of(slot) == "owner"), None):
        inquiry.learn("owner", Convention(f"`{owner}` gets a stand-in with the attributes that it reads."))
    if guessed := [f"`{s.name}` = {passes[s.name]}" for s in inquiry.unexplained(None) if s.name in passes]:
        text = f"Parameters with unknown names were turned off: {'; '.join(guessed)}."
        inquiry.learn("guessed", Convention(text, UNSURE))
    if left := untested(inquiry.draft):
        text = f"Left at their defaults, and so not tested: {', '.join(f'`{name}`' for name in left)}."
        inquiry.learn("left", Convention(text, UNSURE, is_usual=True))
