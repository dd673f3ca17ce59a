"""Whether a kernel with the contract's signature has conventions of its own.

Only another form of call counts. A kernel that is called as the contract says is held to the contract, so its
missing scale or its top-left mask stays a convention.
"""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.conventions.draft import Convention, Draft


def in_the_call(draft: Draft, plain: FmhaArgs, claims: Claims) -> bool:
    form = draft.form
    is_laid_out_alike = (
        form.layout == claims.layouts[0]
        and (form.q, form.k, form.v) == (" ".join(form.q_order), *[" ".join(form.k_order)] * 2)
        and not form.grouped
        and len(draft.tensors) == 3
    )
    return (
        not is_laid_out_alike
        or draft.arrays != "torch"
        or draft.output.pattern != form.q
        or draft.output.pick.startswith(("result[", "result."))
        or (plain.causal and "causal" not in claims.features)
    )


def in_any_way(draft: Draft, plain: FmhaArgs, claims: Claims) -> bool:
    window = draft.conventions.get("window")
    return (
        in_the_call(draft, plain, claims)
        or not set(draft.declares["precisions"]) & set(claims.precisions)
        or bool({"mask_axes", "kv_precisions"} & draft.declares.keys())
        or not draft.passes.keys().isdisjoint(claims.unknown)
        or bool(window and window.refuses and not window.flag and "window" in window.passes)
    )


def with_dropout(draft: Draft, claims: Claims) -> Draft:
    """Under the contract's own names it is tested as it is without a wrapper."""
    names = [slot.name for slot in draft.slots if slot.name in ("dropout_p", "dropout_seed")]
    if "dropout_p" not in claims.features or any(slot.name == "training" for slot in draft.slots):
        return draft
    return draft.knowing("dropout", Convention(passes={name: name for name in names}))
