"""What the function does with memory: views, a buffer for the output, and autograd's graph."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from fmha_harness.conventions.bench import CallResult
from fmha_harness.conventions.draft import REVIEW, WRONG, Finding
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.roles import BUFFER

_STRIDED = {"probe": "strided"}


def try_padded_cache(inquiry: Inquiry) -> None:
    if inquiry.draft.form.takes_lengths:
        return
    padded = replace(inquiry.draft, form=replace(inquiry.draft.form, padded=True))
    for slot in (slot for slot in inquiry.unexplained("kv_lens") if slot.kind in (None, "tensor")):
        text = f"K and V are padded, and `{slot.name}` has the lengths in use."
        draft = padded.knowing("kv_lens", Finding(text, passes={slot.name: "kv_lens"}))
        if inquiry.bench.try_call(draft, inquiry.plain).answered:
            inquiry.draft = draft
            return


def try_views(inquiry: Inquiry) -> None:
    views = replace(inquiry.draft, copies=False)
    if (
        views.passes != inquiry.draft.passes
        and (verdict := inquiry.bench.try_call(views, inquiry.plain)).raised
    ):
        inquiry.learn(
            "copies", Finding(f"It takes no transposed view ({verdict.complaint}), so it gets copies.")
        )
    else:
        inquiry.draft = views
    if len(inquiry.draft.tensors) < 3 and not inquiry.draft.in_memory:
        inquiry.learn(
            "fused", Finding("The fused tensor is a copy, so a read outside it goes unseen.", REVIEW)
        )
    settings = [{}, *inquiry.examples.values()]
    verdicts = [
        (s, inquiry.try_call(s | _STRIDED | {"seed": seed})) for seed, s in enumerate([{}, {}, *settings])
    ]
    if raised := next((verdict for _, verdict in verdicts if verdict.raised), None):
        text = f"It takes only contiguous tensors ({raised.complaint})."
        inquiry.learn("strides", Finding(text, declares={"contiguous": True}))
    elif any(verdict.wrong for setting, verdict in verdicts if not setting):
        on_copies = inquiry.bench.try_call(replace(inquiry.draft, copies=True), inquiry.plain)
        if on_copies.right and not (
            inquiry.draft.form.paged or inquiry.draft.form.padded
        ):  # those hold poison
            text = "It is wrong on strided views. If it is not meant for them, declare contiguous=True."
            inquiry.learn("strides", Finding(text, WRONG))


def hand_over_buffer(inquiry: Inquiry) -> None:
    """The oracle's own buffer has guards around it, which one made by the wrapper lacks."""
    draft = inquiry.draft
    filled = [name for name, code in draft.passes.items() if code == BUFFER]
    optional = [slot.name for slot in inquiry.unexplained("out") if not slot.required and not slot.guessed]
    if filled:
        inquiry.learn(
            "out", Finding(f"`{filled[0]}` is a buffer for the output.", passes={filled[0]: BUFFER})
        )
    is_as_given = (
        draft.output.pattern == draft.form.q == " ".join(draft.form.q_order) and not draft.output.cast
    )
    if not (filled or optional) or not is_as_given or any(f.after for f in draft.findings.values()):
        return
    [name, *_] = filled or optional
    found = Finding(
        f"`{name}` is a buffer for the output.", passes={name: "out"}, takes={"out": None} if filled else {}
    )
    pick = "out" if filled else f"({draft.output.pick} if out is None else out)"
    handed = replace(draft, output=replace(draft.output, pick=pick)).knowing("out", found)
    if inquiry.bench.try_call(handed, inquiry.plain).answered:
        inquiry.draft = handed


def try_gradients(inquiry: Inquiry) -> None:
    verdict = inquiry.try_call({"backward": True}, compare=False)
    output = inquiry.bench.output
    try:
        if verdict.answered and isinstance(output, Tensor):
            output.sum().backward()
            return
        reason = verdict.complaint if verdict.raised else "it fails when its inputs need gradients"
    except Exception as error:
        reason = CallResult(raised=error).complaint
    inquiry.learn(
        "gradients", Finding(f"autograd can't go through it ({reason}).", declares={"differentiable": False})
    )
