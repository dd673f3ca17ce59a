"""Finds the LSE: what asks for it, where it comes back, its shape and its base."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.axes import described, shape_of, to_ours
from fmha_harness.conventions.draft import UNSURE, WRONG, Convention, Draft
from fmha_harness.conventions.glossary import SIZES
from fmha_harness.conventions.inquiry import Inquiry, lengths
from fmha_harness.conventions.outputs import outputs_in, tensors_in
from fmha_harness.conventions.roles import LSE_BUFFER, Slot, role_of

_ON: Setting = {"save_softmax": True}
_DENSE = ("b h s", "b s h", "s b h", "h b s", "bh s", "h bs", "bs h", "b h", "h s", "s h", "s", "h")
_BASES = {"": "a natural log", " * math.log(2)": "in base 2"}


def find_lse(inquiry: Inquiry) -> None:
    named = [*inquiry.unexplained("return_lse"), *inquiry.unexplained("lse")]
    odd = lengths(37, 37) if inquiry.queries > 1 else lengths(1, 37)
    settings = [_ON, *([_ON | odd] if inquiry.try_call(odd).right else [])]
    nearest: list[tuple[float, Draft]] = []
    for slot in [
        *(slot for slot in named if not slot.guessed),
        None,
        *(s for s in named if s.guessed),
    ]:
        for draft in list(_drafts(inquiry, slot)):
            verdicts = [inquiry.bench.try_call(draft, inquiry.case(setting)) for setting in (*settings, {})]
            if all(verdict.right for verdict in verdicts):
                inquiry.draft, inquiry.examples["return_lse"] = draft, _ON
                return
            if verdicts[0].answered and verdicts[-1].answered:
                nearest.append((round(sum(verdict.error for verdict in verdicts), 1), draft))
    if nearest:
        inquiry.draft, inquiry.examples["return_lse"] = min(nearest, key=lambda pair: pair[0])[1], _ON
        found = inquiry.draft.conventions["return_lse"]
        text = f"{found.text} That is the nearest known convention, but it fails. If that is no LSE, drop it."
        inquiry.learn("return_lse", replace(found, text=text, flag=WRONG))
    elif asking := [slot.name for slot in named if not slot.guessed]:
        inquiry.learn(
            "return_lse", Convention(f"`{asking[0]}` gave no LSE of a known shape; it is not tested.", UNSURE)
        )


def _drafts(inquiry: Inquiry, slot: Slot | None) -> Iterator[Draft]:
    draft, bench, case = inquiry.draft, inquiry.bench, inquiry.case(_ON)
    if slot and slot.kind != "bool" and (role_of(slot) == "lse" or draft.passes.get(slot.name) == LSE_BUFFER):
        for base, meaning in _BASES.items():
            text = f"`{slot.name}` is a buffer for the LSE, which is {meaning}."
            yield draft.knowing(
                "return_lse",
                Convention(text, "", {slot.name: LSE_BUFFER}, lse=(f"lse = {LSE_BUFFER}{base}",)),
            )
    passes = {slot.name: "return_lse"} if slot else {}
    verdict = bench.try_call(
        draft.knowing("return_lse", Convention(passes=passes, lse=("lse = None",))), case
    )
    if verdict.raised or verdict.died:
        return
    sizes, result, before = bench.sizes(draft, case), bench.result, draft.output
    picks = [o.pick for o in outputs_in(result, draft.form, sizes) if o.pattern == before.pattern]
    if picks and before.pick not in (*picks, "buffer"):
        draft = replace(draft, output=replace(before, pick=f"({picks[0]} if return_lse else {before.pick})"))
    occasion = f"With `{slot.name}` it" if slot else "It always"
    ours = "ht" if draft.form.packed else "bhs"
    for pattern in ("h t", "t h") if draft.form.packed else _DENSE:
        if any(sizes[letter] > 1 for letter in ours if letter not in pattern):
            continue
        shape = shape_of(pattern, sizes)
        codes = [
            pick + ("[..., 0]" if tensor.dim() > len(shape) else "")
            for pick, tensor in tensors_in(result)
            if tensor.is_floating_point() and tensor.shape in (shape, (*shape, 1))
        ]
        sums = dict.fromkeys(codes, "the LSE")
        sums |= {f"({a} + {b}.log())": "each row's maximum and sum" for a, b in permutations(codes, 2)}
        for code, what in sums.items():
            for cut in ("", *(["[..., :queries]"] if pattern.endswith(" s") else [])):
                for base, meaning in _BASES.items():
                    text = (
                        f"{occasion} returns {what}, {described(pattern)}{', padded' * bool(cut)}: {meaning}."
                    )
                    line = f"lse = {to_ours(code + cut, pattern, ours, SIZES)}{base}"
                    yield draft.knowing("return_lse", Convention(text, passes=passes, lse=(line,)))
