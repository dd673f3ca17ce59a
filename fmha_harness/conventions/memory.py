"""What the function does with memory: views, a buffer for the output, and autograd's graph."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.autograd import Function

from fmha_harness.conventions.draft import REVIEW, Convention
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.roles import BUFFER


def try_padded_cache(inquiry: Inquiry) -> None:
    if inquiry.draft.form.takes_lengths:
        return
    padded = replace(inquiry.draft, form=replace(inquiry.draft.form, padded=True))
    for slot in (slot for slot in inquiry.unexplained("kv_lens") if slot.kind in (None, "tensor")):
        text = f"K and V are padded, and `{slot.name}` has the lengths in use."
        draft = padded.knowing("kv_lens", Convention(text, passes={slot.name: "kv_lens"}))
        if inquiry.bench.try_call(draft, inquiry.plain).answered:
            inquiry.draft = draft
            return


def try_views(inquiry: Inquiry) -> None:
    views = replace(inquiry.draft, copies=False)
    if (
        views.passes != inquiry.draft.passes
        and not (verdict := inquiry.bench.try_call(views, inquiry.plain)).right
    ):
        why = (
            f"takes no transposed view ({verdict.complaint})"
            if verdict.raised
            else "is wrong on a transposed view"
        )
        inquiry.learn("copies", Convention(f"It {why}, so it gets copies.", "" if verdict.check else REVIEW))
    else:
        inquiry.draft = views
    if len(inquiry.draft.tensors) < 3 and not inquiry.draft.in_memory:
        inquiry.learn(
            "fused", Convention("The fused tensor is a copy, so a read outside it goes unseen.", REVIEW)
        )


def hand_over_buffer(inquiry: Inquiry) -> None:
    """The oracle's own buffer has guards around it, which one made by the wrapper lacks."""
    draft = inquiry.draft
    filled = [name for name, code in draft.passes.items() if code == BUFFER]
    optional = [slot.name for slot in inquiry.unexplained("out") if not slot.required and not slot.guessed]
    if filled:
        inquiry.learn(
            "out", Convention(f"`{filled[0]}` is a buffer for the output.", passes={filled[0]: BUFFER})
        )
    is_as_given = (
        draft.output.pattern == draft.form.q == " ".join(draft.form.q_order) and not draft.output.cast
    )
    if not (filled or optional) or not is_as_given or any(f.after for f in draft.conventions.values()):
        return
    [name, *_] = filled or optional
    found = Convention(
        f"`{name}` is a buffer for the output.", passes={name: "out"}, takes={"out": None} if filled else {}
    )
    pick = "out" if filled else f"({draft.output.pick} if out is None else out)"
    handed = replace(draft, output=replace(draft.output, pick=pick)).knowing("out", found)
    if inquiry.bench.try_call(handed, inquiry.plain).answered:
        inquiry.draft = handed


def try_gradients(inquiry: Inquiry) -> None:
    """The backward pass is not run: what it raises is for `check --backward` to report."""
    if inquiry.draft.arrays != "torch":
        return
    verdict = inquiry.try_call({"backward": True}, compare=False)
    output = inquiry.bench.output
    if not (verdict.answered and isinstance(output, Tensor) and _has_backward(output.grad_fn)):
        found = Convention("autograd can't go through it.", declares={"differentiable": False}, is_usual=True)
        inquiry.learn("gradients", found)
    elif name := inquiry.bench.backward:
        inquiry.learn("gradients", Convention(f"Its backward pass is `{name}`."))


def _has_backward(node: Any) -> bool:
    """Of this node of autograd's graph. A `Function` may define only its forward pass."""
    waiting, seen = [node], set()
    while node and waiting:
        if (step := waiting.pop()) and step not in seen:
            seen.add(step)
            own = getattr(step, "_forward_cls", None)
            if own and own.backward is Function.backward and own.vjp is Function.vjp:
                return False
            waiting += [earlier for earlier, _ in step.next_functions]
    return node is not None
