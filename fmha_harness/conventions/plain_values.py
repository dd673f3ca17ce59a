"""What a parameter might be given so that the function computes plain attention."""

from __future__ import annotations

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.conventions.forms import InputLayout
from fmha_harness.conventions.glossary import IMPORTS, glossary_of, names_in
from fmha_harness.conventions.roles import ROLES, Slot, role_of

SIZES = {
    "tensor": (
        *("cu_seqlens_q", "cu_seqlens_kv", "block_table", "kv_lens", "q_lens"),
        *("page_indptr", "page_indices", "last_page_lens"),
    ),
    "int": ("queries", "keys", "heads", "kv_heads", "heads // kv_heads", "batch", "dim", "page_size"),
}
_OFF_VALUES = ((None, "None"), ("bool", "False"), ("int", "0"), ("int", "-1"), ("float", "0.0"))
"""For a required parameter whose usual values fail, or whose name says nothing. Each has its kind."""
OFF_BY_HEAD = (
    "None",
    "torch.full((heads,), -torch.inf, device=q.device)",
    "torch.zeros(heads, device=q.device)",
)
OFF_NUMBERS = ("None", "0.0", "-1", "1e30")
_ALWAYS = {"scale", "scale in base 2", "causal", "grouping", "group", "heads", "kv_heads", "offset"}
_ALWAYS |= {"dim", "value dim", "width", "type", "kv type", "cache type", "device", "interpret"}
"""Their defaults, if they have any, can't suit every case."""
_OF_LAYOUT = {
    *("cu_seqlens_q", "cu_seqlens_kv", "queries", "keys", "kv_lens"),
    *("block_table", "page_indptr", "page_indices", "last_page", "page_size"),
}
_OFF_DEFAULTS = ("None", "False", "0", "0.0", "-1", "-1.0", "(-1, -1)", "[-1, -1]", "(None, None)")


def is_off(slot: Slot) -> bool:
    return slot.default in _OFF_DEFAULTS


def must_be_given(slot: Slot, form: InputLayout) -> bool:
    role = role_of(slot)
    if slot.guessed or role == "owner":
        return False
    if slot.required or role in _ALWAYS:
        return True
    if role in _OF_LAYOUT:
        return form.takes_lengths or role == "kv_lens"
    return not is_off(slot) and role in PARAMETERS and role not in ("return_lse", "q", "k", "v")


def plain_values(slot: Slot, form: InputLayout) -> list[str | None]:
    """None leaves the parameter out."""
    role = role_of(slot)
    named: list[str | None] = list(ROLES[role].values if role in ROLES else ())
    if role in PARAMETERS and role not in ROLES:
        named = list(OFF_BY_HEAD if PARAMETERS[role].axes == "h" else OFF_NUMBERS)
    if role == "kv_lens" and form.appends:
        named += ["kv_lens - q_lens" if form.by_slot else "kv_lens + q_lens"]
    if not slot.required:
        of_layout = _OF_LAYOUT if form.paged else _OF_LAYOUT - {"kv_lens", "block_table", "page_size"}
        named = [*named, None] if role in {*_ALWAYS, *of_layout, "dropout_p"} else [None, *named]
    elif role not in ("scale", "causal", "offset"):  # a constant in their place would hide what they do wrong
        named += [code for kind, code in _OFF_VALUES if slot.kind in (None, kind) or kind is None]
    return [code for code in dict.fromkeys(named) if code is None or is_defined(code, form)]


def is_defined(code: str, form: InputLayout) -> bool:
    given = ("q", "k", "v", "scale", "causal", "k_scale", "v_scale")
    return names_in(code) <= {*given, *IMPORTS, *form.parameters, *glossary_of(form)}
