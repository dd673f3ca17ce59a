"""What the function does where the numbers of queries and keys differ."""

from __future__ import annotations

from fmha_harness.conventions.draft import REVIEW, Convention
from fmha_harness.conventions.glossary import names_in
from fmha_harness.conventions.inquiry import Inquiry, lengths
from fmha_harness.conventions.roles import role_of

TOP_LEFT = Convention(
    "The first query lines up with the first key (top left).", REVIEW, declares={"alignment": "top_left"}
)


def find_alignment(inquiry: Inquiry) -> None:
    draft, form, keys = inquiry.draft, inquiry.draft.form, inquiry.keys
    used = set().union(*map(names_in, draft.passes.values()))
    if form.layout == "thd" and not used & {"cu_seqlens_kv", "kv_lens"}:
        text = "One set of lengths serves Q, K and V."
        inquiry.learn("alignment", Convention(text, declares={"equal_lengths": True}))
    elif offsets := [
        slot.name for slot in draft.slots if role_of(slot) == "offset" and slot.name in draft.passes
    ]:
        refuses = {"any(queries > keys for queries, keys in lengths)": "its query offset would be negative"}
        text = f"`{offsets[0]}` is the position of the first query."
        inquiry.learn("alignment", Convention(text, refuses=refuses))
    elif not (form.paged or form.padded) and inquiry.queries == keys:  # a cache's queries are its last keys'
        sizes = [lengths(keys, 2 * keys), lengths(2 * keys, keys), lengths(keys // 2, keys)]
        examples = [inquiry.examples[name] for name in ("causal", "window") if name in inquiry.examples]
        pairs = [
            (inquiry.try_call(example | size), inquiry.try_call(example | size, TOP_LEFT))
            for example in examples[:1]
            for size in sizes
        ]
        errors = [(ours.error, other.error) for ours, other in pairs if ours.answered]
        if any(other.right for _, other in pairs) and all(other <= ours + 0.05 for ours, other in errors):
            inquiry.learn("alignment", TOP_LEFT)
