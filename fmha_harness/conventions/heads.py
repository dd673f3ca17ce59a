"""Which KV head a query head reads."""

from __future__ import annotations

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.conventions.draft import REVIEW, Convention
from fmha_harness.conventions.glossary import names_in
from fmha_harness.conventions.inquiry import Inquiry
from fmha_harness.conventions.roles import role_of


def find_head_order(inquiry: Inquiry) -> None:
    draft, form = inquiry.draft, inquiry.draft.form
    if "kv_heads" in form.fixed or "group_sizes" in draft.declares:
        return
    setting = {"num_head": 6, "num_kv_heads": 2}
    if not (verdict := inquiry.try_call(setting)).answered or not verdict.right:
        used = set().union(*map(names_in, draft.passes.values()))
        is_torchs = any(role_of(slot) == "grouping" for slot in draft.slots)  # `enable_gqa` has one meaning
        if verdict.answered and not is_torchs and inquiry.try_call(setting, cycled := _cycled(inquiry)).right:
            inquiry.learn("head order", cycled)
        elif "h" not in form.k.split() and "kv_heads" not in used:
            text = (
                "Its heads share an axis, and nothing gives the number of KV heads, so there are no groups."
            )
            inquiry.learn("head order", Convention(text, declares={"group_sizes": (1,)}))


def _cycled(inquiry: Inquiry) -> Convention:
    """The query heads go to it in another order, and so does all that belongs to them."""
    form = inquiry.draft.form
    axis, kv_axis = form.q_order.index("h"), form.k_order.index("h")
    first = [
        f"order = torch.arange(q.shape[{axis}], device=q.device).view(k.shape[{kv_axis}], -1).T.flatten()",
        f"q = q.index_select({axis}, order) if q.shape[{axis}] > k.shape[{kv_axis}] else q",
    ]
    for name in inquiry.examples:
        if "h" in (axes := PARAMETERS[name].axes):
            first.append(
                f"{name} = None if {name} is None else {name}.index_select({axes.index('h')}, order)"
            )
    has_lse = "return_lse" in inquiry.examples
    return Convention(
        "Query head h reads KV head h % kv_heads: the KV heads are cycled, not grouped.",
        REVIEW,
        first=tuple(first),
        after=(f"output = output.index_select({axis}, order.argsort())",),
        lse=("lse = lse.index_select(-2, order.argsort())",) if has_lse else (),
    )
