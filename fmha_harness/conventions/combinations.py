"""Tries the features in pairs, and on rows that see no key."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.draft import WRONG, Convention
from fmha_harness.conventions.inquiry import Inquiry, lengths, ragged
from fmha_harness.conventions.roles import role_of

_FOLDS = {
    "mask": "mask.tril({diagonal})",
    "bias": "bias.masked_fill(torch.ones_like(bias, dtype=torch.bool).triu({diagonal} + 1), -torch.inf)",
}
_POSITIVE_INFINITY = "lse = lse.masked_fill(lse == torch.inf, -torch.inf)"


def try_pairs(inquiry: Inquiry) -> None:
    examples = {
        name: s for name, s in inquiry.examples.items() if name != "scale" and inquiry.try_call(s).right
    }
    # torch chooses its code by the head sizes, and only some of that takes both a mask and the causal flag.
    paths = [
        {},
        *(path for path in [{"head_dim_v": inquiry.plain.head_dim // 2}] if inquiry.try_call(path).right),
    ]
    for pair in combinations(examples, 2):
        settings = [examples[pair[1]] | examples[pair[0]] | path for path in paths]
        verdicts = [inquiry.try_call(setting) for setting in settings]
        if all(verdict.right or verdict.refused for verdict in verdicts):
            continue
        raised = next((verdict for verdict in verdicts if verdict.raised), None)
        # In transformers' interface, a mask replaces the flag. Elsewhere, to drop it in silence is a fault.
        may_fold = raised or any(role_of(slot) == "owner" for slot in inquiry.draft.slots)
        other = next((name for name in _FOLDS if set(pair) == {"causal", name}), None)
        if other and may_fold and all(inquiry.try_call(s, _folded(inquiry, other)).right for s in settings):
            found = _folded(inquiry, other)
        elif all(verdict.right or verdict.refused or verdict.check for verdict in verdicts):
            continue
        else:
            setting = next(s for s, verdict in zip(settings, verdicts, strict=True) if not verdict.right)
            found = Convention(
                f"`{pair[0]}` and `{pair[1]}` together fail, on {inquiry.case(setting).id}.", WRONG
            )
        inquiry.learn(" and ".join(pair), found)


def _folded(inquiry: Inquiry, name: str) -> Convention:
    is_top_left = inquiry.draft.declares.get("alignment") == "top_left"
    joined = _FOLDS[name].format(diagonal=0 if is_top_left else f"{name}.shape[-1] - {name}.shape[-2]")
    return Convention(
        f"It applies no causal mask beside a {name} of ours, so the two are joined.",
        first=(f"if causal and {name} is not None:\n    {name}, causal = {joined}, False",),
    )


def try_empty_rows(inquiry: Inquiry) -> None:
    queries, keys, examples = inquiry.queries, inquiry.keys, inquiry.examples
    emptying: list[Setting] = [lengths(queries, 0)]
    if inquiry.draft.form.takes_lengths:
        emptying.append(ragged((queries, keys), (queries, 0)))
    for name in examples.keys() - {"scale", "return_lse"}:
        emptying += [examples[name] | lengths(*tall) for tall in ((2 * keys, keys), (keys, keys // 2))]
    if "mask" in examples:
        hiding = examples["mask"] | {"mask_pattern": "empty_rows"}
        emptying += [setting | hiding for setting in examples.values()]
    emptying = [setting | examples.get("return_lse", {}) for setting in emptying]

    def is_clean(supposing: Convention | None = None) -> bool:
        return all(inquiry.try_call(setting, supposing).clean_empty_rows for setting in emptying)

    if is_clean():
        return
    flipped = Convention("The LSE of a row that sees no key is +inf.", lse=(_POSITIVE_INFINITY,))
    anything = Convention(
        "A row that sees no key does not get zeros and an LSE of -inf, so it is not compared."
    )
    if "return_lse" in examples and is_clean(flipped):
        inquiry.learn("empty rows", flipped)
    else:
        inquiry.learn("empty rows", replace(anything, declares={"empty_rows": "undefined"}))
