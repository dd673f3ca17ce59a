"""Asks the oracle which named allowances, if any, the function's arithmetic needs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.parts import Setting
from fmha_harness.calling import KernelRaised
from fmha_harness.conventions.draft import REVIEW, WRONG, Convention
from fmha_harness.conventions.inquiry import Inquiry, lengths
from fmha_harness.kernels.worker.own_checks import failed_check
from fmha_harness.oracle.examine import examine
from fmha_harness.oracle.subject import Subject

_MOST_UNEXPLAINED = 3


def find_allowances(inquiry: Inquiry) -> None:
    unexplained = 0
    for precision in inquiry.draft.declares["precisions"]:
        for choices in _settings(inquiry):
            subject = Subject(inquiry.bench.kernel(inquiry.draft))
            subject.claims = replace(subject.claims, devices=(inquiry.bench.device.type,), contiguous=True)
            settings = (setting | {"precision": precision} for setting in choices)
            setting = next((s for s in settings if not subject.refusal(inquiry.case(s))), None)
            unexplained += bool(setting and not _passes(inquiry, subject, setting))
            if unexplained >= _MOST_UNEXPLAINED:
                return


def _settings(inquiry: Inquiry) -> list[list[Setting]]:
    """Of each list, the first that the function takes. They show rounding most, or empty rows that
    hold zeros on ordinary values only."""
    small: list[Setting] = [{"batch": 1, "num_head": 1, "num_kv_heads": None}, {}]
    changing = {name: s for name, s in inquiry.examples.items() if name not in ("scale", "mask", "window")}
    everything = {field: value for setting in changing.values() for field, value in setting.items()}
    kinds: list[list[Setting]] = [
        [lengths(inquiry.queries, 0) | {"head_dim": 64, "head_dim_v": None}, lengths(inquiry.queries, 0)],
        [{"head_dim": dim, "head_dim_v": None} for dim in (40, 32, 128)] + [{}],
        [lengths(1, 1100), lengths(inquiry.queries, 1024), lengths(256, 256)],
        [everything | {"scale_bmm1": 1.0}, everything, {"scale_bmm1": 1.0}],
    ]
    return [[size | setting for setting in kind for size in small] for kind in kinds]


def _passes(inquiry: Inquiry, subject: Subject, setting: Setting) -> bool:
    case = inquiry.case(setting)._replace(torch_device=inquiry.bench.device.type)
    fault = inquiry.bench.previous_crash(inquiry.draft, case)
    proposed: dict[str, Any] = {}
    try:
        if not fault:
            found = examine(subject, subject.problem(case))
            fault, proposed = str(found.fault or ""), found.hint.keywords if found.hint else {}
    except KernelRaised as raised:
        error = raised.__cause__ or raised
        fault = (
            None if isinstance(error, NotImplementedError) or failed_check(error) else f"it raised {error!r}"
        )
    if not fault:
        return True
    if "empty_rows" in proposed:
        text = "A row that sees no key is not always zeros, so it is not compared."
        inquiry.learn("empty rows", Convention(text, declares={"empty_rows": "undefined"}))
    if "finite_padding" in proposed:
        text = "It loads a cache's unused slots, so they must be finite."
        inquiry.learn("padding", Convention(text, REVIEW, declares={"finite_padding": True}))
    if names := tuple(name for name in ALLOWANCES if name in proposed.get("allows", ())):
        text = (
            f"It is within the bound only if {', and if '.join(ALLOWANCES[name].meaning for name in names)}."
        )
        inquiry.learn(
            "allowances",
            Convention(text, REVIEW, declares={"allows": names}),
        )
    if names or proposed.keys() & {"empty_rows", "finite_padding"}:
        return True
    inquiry.learn(
        "oracle", Convention(f"The oracle fails it on {inquiry.case(setting).id}: {fault[:200]}", WRONG)
    )
    return False
