"""What the function does where the numbers of queries and keys differ."""

from __future__ import annotations

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.parts import Setting
from fmha_harness.conventions.draft import REVIEW, WRONG, Finding
from fmha_harness.conventions.glossary import names_in
from fmha_harness.conventions.inquiry import Inquiry, lengths
from fmha_harness.conventions.readings import other_topics

_LONGEST_SQUARE = {"cpu": 1200}
"""On other devices, 8192. A decoding case would cost far more than the budget of `check` allows for."""


def find_alignment(inquiry: Inquiry) -> None:
    if inquiry.queries < inquiry.keys:
        return  # it may take nothing else: see limits.py
    _find_refusals(inquiry, None)
    examples = {
        name: setting for name, setting in inquiry.examples.items() if inquiry.try_call(setting).right
    }
    for name in examples:
        _find_refusals(inquiry, name)
    unequal = [*_unequal(inquiry.keys)["1 < queries < keys"], *_unequal(inquiry.keys)["queries > keys"]]
    fair = [size for size in unequal if inquiry.plain.causal or inquiry.try_call(size).right]
    failed = {
        name: size for name in examples for size in fair if inquiry.try_call(examples[name] | size).wrong
    }
    if not failed:
        if "causal" in examples and any(inquiry.try_call(examples["causal"] | size).right for size in fair):
            inquiry.learn("alignment", Finding("The last query lines up with the last key (bottom right)."))
    elif any(inquiry.try_call(s | size, top_left=True).wrong for s in examples.values() for size in fair):
        name, size = next(iter(failed.items()))
        case = inquiry.case(examples[name] | size)
        inquiry.learn(
            "alignment", Finding(f"`{name}` is aligned in no one known way: it fails on {case.id}.", WRONG)
        )
    else:
        inquiry.learn("alignment", _top_left(inquiry, ["causal"] if inquiry.plain.causal else list(failed)))


def _unequal(size: int) -> dict[str, list[Setting]]:
    wide = [(size, 2 * size), (size // 2, size), (37, 70)]
    return {
        "1 < queries < keys": [lengths(*pair) for pair in wide],
        "1 == queries < keys": [lengths(1, size)],
        "queries > keys": [lengths(*reversed(pair)) for pair in wide],
    }


def _find_refusals(inquiry: Inquiry, name: str | None) -> None:
    example, refused, complaint = inquiry.examples[name] if name else {}, list[str](), ""
    for relation, sizes in _unequal(inquiry.keys).items():
        if name:
            sizes = [size for size in sizes if inquiry.try_call(size, compare=False).answered]
        verdicts = [inquiry.try_call(example | size, compare=False) for size in sizes]
        is_meant = relation != "1 == queries < keys" or refused  # else it is a limit on lengths, or a fault
        if verdicts and is_meant and all(verdict.raised for verdict in verdicts):
            refused.append(relation)
            complaint = complaint or verdicts[0].complaint
    used = set().union(*map(names_in, inquiry.draft.passes.values()))
    if not name and inquiry.draft.form.layout == "thd" and not used & {"cu_seqlens_kv", "kv_lens"}:
        refused, complaint = list(_unequal(1)), "one set of lengths serves Q, K and V"
    if refused:
        if len(refused) == 3:
            refused = ["queries != keys"]
        relation = " or ".join(refused).replace("1 < queries < keys or 1 == queries", "queries")
        when = (f"{name!r} in asked and " if name else "") + f"any({relation} for queries, keys in lengths)"
        what = f"{f'`{name}` with ' * bool(name)}{relation}"
        found = Finding(f"It refuses {what} ({complaint}).", refuses={when: f"it refuses {what}"})
        inquiry.learn(f"lengths, {name}", found)


def _top_left(inquiry: Inquiry, names: list[str]) -> Finding:
    form = inquiry.draft.form
    listed = ", ".join(f"`{name}`" for name in names)
    text = f"For {listed}, the first query lines up with the first key (top left)"
    asked = f"{{{', '.join(map(repr, names))}}} & {{*asked}}" if names != ["causal"] else "causal"
    if form.takes_lengths:
        when = f"{asked} and any(queries != keys for queries, keys in lengths)"
        return Finding(
            f"{text}, so only equal lengths are tested.", REVIEW, refuses={when: "it aligns at the top left"}
        )
    axis = form.q_order.index("s")
    zeros, longest = "0, 0, " * (3 - axis), _LONGEST_SQUARE.get(inquiry.bench.device.type, 8192)
    is_on = " or ".join(name if name == "causal" else f"{name} is not None" for name in names)
    padding = [f"q = pad(q, ({zeros}shift, 0))"]
    for name in inquiry.examples:
        if PARAMETERS[name].axes == "bhqk":
            padded = f"pad({name}, (0, 0, shift, 0), value={PARAMETERS[name].neutral})"
            padding.append(f"{name} = None if {name} is None else {padded}")
    refuses = {
        f"{asked} and any(queries < keys > {longest} for queries, keys in lengths)": "too long to pad Q"
    }
    for name in (t.name for t in other_topics() if t.follows_rows and t.name in inquiry.examples):
        when = f"{name!r} in asked and {asked} and any(queries != keys for queries, keys in lengths)"
        refuses[when] = f"padding Q would move the rows of {name}"
    if names != ["causal"]:
        when = f"{asked} and not causal and any(queries > keys for queries, keys in lengths)"
        refuses[when] = "it has no position before the first key"
    return Finding(
        f"{text}. The contract lines up the last ones, so Q is padded or cut to the keys' length.",
        REVIEW,
        first=(
            f"shift = k.shape[{axis}] - q.shape[{axis}] if {is_on} else 0",
            "\n    ".join(["if shift:", *padding]),
        ),
        after=(f"if shift:\n    output = pad(output, ({zeros}-shift, 0))",),
        lse=("lse = pad(lse, (-shift, 0), value=-torch.inf)",) if "return_lse" in inquiry.examples else (),
        refuses=refuses,
    )
