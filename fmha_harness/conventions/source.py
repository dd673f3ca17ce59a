"""A draft as Python. The experiments run the very code that is written out."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.conventions.axes import to_ours
from fmha_harness.conventions.draft import Draft
from fmha_harness.conventions.glossary import IMPORTS, OF_CASE, SIZES, definitions, glossary_of, names_in
from fmha_harness.wording import printable

_WIDTH = 110
_OPENING = (
    '"""Written by `fmha-harness adapt`. Review each convention: a fault can look like a convention."""'
)


def functions(draft: Draft) -> str:
    return "\n\n\n".join(filter(None, (_refusal(draft), _attention(draft))))


def decorator(draft: Draft) -> str:
    keywords = [f"{name}={_literal(value)}" for name, value in draft.declares.items()]
    return _call("kernel", keywords + (["refuses=refusal"] if _refusal(draft) else []), room=_WIDTH - 1)


def imports(*code: str) -> list[str]:
    used = set().union(*map(names_in, code))
    return [statement for name, statement in IMPORTS.items() if name in used]


def wrapper(draft: Draft, notes: Sequence[str], loading: str) -> str:
    """`loading` is the code that defines `theirs`."""
    decorated = f"@{decorator(draft)}\n{_attention(draft)}"
    needed = imports(loading, decorated, _refusal(draft))
    groups = [
        [line for line in needed if line.split()[1].startswith(own)] for own in ("torch", "fmha_harness")
    ]
    standard = [line for line in needed if not any(line in group for group in groups)]
    head = [
        _OPENING,
        *map("\n".join, filter(None, (standard, *groups))),
        loading,
        "\n".join(map(_comment, notes)),
    ]
    return "\n\n\n".join(filter(None, ("\n\n".join(head), _refusal(draft), decorated))) + "\n"


def one_line(text: str) -> str:
    """In ASCII, so that nothing in it ends a comment or reorders a line."""
    return " ".join(printable(text).split()).encode("ascii", "backslashreplace").decode()


def _comment(text: str) -> str:
    return textwrap.fill(
        one_line(text), _WIDTH, initial_indent="# - ", subsequent_indent="#   ", break_on_hyphens=False
    )


def _attention(draft: Draft) -> str:
    conventions, (output, form) = draft.conventions.values(), (draft.output, draft.form)
    name = "theirs" if draft.arrays == "torch" else f"with_arrays(theirs, {json.dumps(draft.arrays)})"
    call = _call(name, _arguments(draft), room=_WIDTH - len("    result = "))
    read = to_ours(output.pick, output.pattern, form.q_order, SIZES) + (".to(q.dtype)" if output.cast else "")
    read = read[1:-1] if read == output.pick and read[0] == "(" else read
    after, lse = [s for f in conventions for s in f.after], [s for f in conventions for s in f.lse]
    if lse:
        ending = [
            f"output = {read}",
            *after,
            "if not return_lse:\n    return output",
            *lse,
            "return output, lse",
        ]
    else:
        ending = [f"output = {read}", *after, "return output"] if after else [f"return {read}"]
    calling = [f"result = {call}" if "result" in names_in("\n".join(ending)) else call, *ending]
    if ending == ["return result"]:
        calling = [f"return {call}"]
    glossary = glossary_of(form)
    rest = [*(s for f in conventions for s in f.before), *calling]
    body = [*(s for f in conventions for s in f.first), *definitions(glossary, rest), *rest]
    used = set().union(*map(names_in, body)) - glossary.keys()
    taken: dict[str, str | None] = dict.fromkeys(("q", "k", "v", *form.parameters))
    taken |= {name: repr(p.off) for name, p in PARAMETERS.items() if name in used and name not in taken}
    taken |= {"scale": None} if "scale" in taken else {}
    taken |= {name: default for convention in conventions for name, default in convention.takes.items()}
    parameters = [name for name, default in taken.items() if default is None]
    parameters += [f"{name}={default}" for name, default in taken.items() if default is not None]
    return _function(_call("def attention", parameters, room=_WIDTH - 1), body)


def _arguments(draft: Draft) -> list[str]:
    passed = draft.passes
    slots = [slot for slot in draft.slots if "." not in slot.name]
    for owner in slots:
        attributes = [(*name.split("."), code) for name, code in passed.items() if "." in name]
        if own := [f"{attribute}={code}" for name, attribute, code in attributes if name == owner.name]:
            passed[owner.name] = _call("SimpleNamespace", own, room=_WIDTH - 10)
    unnamed = [
        at
        for at, slot in enumerate(slots, 1)
        if slot.name in passed and not slot.by_keyword and (slot.by_position or slot.name in draft.tensors)
    ]
    count = max(unnamed, default=0)
    arguments = [passed.get(slot.name, slot.default or "None") for slot in slots[:count]]
    return arguments + [f"{slot.name}={passed[slot.name]}" for slot in slots[count:] if slot.name in passed]


def _refusal(draft: Draft) -> str:
    reasons = {
        when: why for convention in draft.conventions.values() for when, why in convention.refuses.items()
    }
    body = [f"if {when}:\n    return {_literal(one_line(why))}" for when, why in reasons.items()]
    return _function("def refusal(case)", [*definitions(OF_CASE, body), *body, "return None"]) if body else ""


def _function(head: str, body: Iterable[str]) -> str:
    return f"{head}:\n" + textwrap.indent("\n".join(body), "    ")


def _call(name: str, arguments: Sequence[str], room: int) -> str:
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= room and "\n" not in line:
        return line
    return f"{name}(\n" + "".join(textwrap.indent(f"{argument},\n", "    ") for argument in arguments) + ")"


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    return json.dumps(value) if isinstance(value, str) else repr(value).replace(str(2**31), "2**31")
