"""The names that a wrapper's code may use, each with the statement that defines it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cache

from fmha_harness.conventions.axes import to_theirs
from fmha_harness.conventions.forms import InputLayout

Glossary = dict[str, str]
"""A statement comes after those that it needs."""

IMPORTS = {
    "math": "import math",
    "sys": "import sys",
    "Path": "from pathlib import Path",
    "SimpleNamespace": "from types import SimpleNamespace",
    "torch": "import torch",
    "pad": "from torch.nn.functional import pad",
    "kernel": "from fmha_harness import kernel",
    "as_function": "from fmha_harness.conventions.entry import as_function",
    "with_arrays": "from fmha_harness.conventions.arrays import with_arrays",
    "masking": "from fmha_harness.cases.geometry import masking",
    "sequence_groups": "from fmha_harness.cases.geometry import sequence_groups",
    "needed_parameters": "from fmha_harness.contract.limits import needed_parameters",
    "find_function": "from fmha_harness.kernels.worker.loader import find_function",
}
_SIDES = "left, right = window or (None, None)"
OF_CASE = {
    **dict.fromkeys(("causal", "window"), "causal, window = masking(case).causal, masking(case).window"),
    **dict.fromkeys(("left", "right"), _SIDES),
    "asked": "asked = needed_parameters(case)",
    "lengths": "lengths = [(group.queries, group.keys) for group in sequence_groups(case)]",
}
SIZES = {"b": "batch", "h": "heads", "s": "queries", "t": "len(q)", "d": "v.shape[-1]"}
"""Of the output's axes."""
_INTEGERS = "dtype=torch.int32, device=q.device"


@cache
def names_in(code: str) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))


def definitions(glossary: Glossary, code: Iterable[str]) -> list[str]:
    """The statements that this code needs, in order."""
    wanted = set().union(*map(names_in, code))
    for name, statement in reversed(glossary.items()):
        if name in wanted:
            wanted |= names_in(statement)
    return list(dict.fromkeys(statement for name, statement in glossary.items() if name in wanted))


@cache
def glossary_of(form: InputLayout) -> Glossary:
    ours, theirs = form.q_order, form.k_order
    if form.packed:
        of_q = {
            "q_lens": "cu_seqlens_q.diff()",
            "batch": "len(cu_seqlens_q) - 1",
            "queries": "int(q_lens.max())",
        }
    else:
        of_q = {"batch": "len(q)", "queries": f"q.shape[{ours.index('s')}]"}
        of_q["q_lens"] = f"torch.full((batch,), queries, {_INTEGERS})"
    if form.paged:
        of_k = {
            "keys": f"int({'(kv_lens + q_lens)' if form.appends and not form.by_slot else 'kv_lens'}.max())",
            "halves": "k.as_strided((2, *k.shape), (v.storage_offset() - k.storage_offset(), *k.stride()))",
            "page_size": "k.shape[1]",
            "pages": "(kv_lens + page_size - 1) // page_size",
            "page_indptr": "pad(pages.cumsum(0), (1, 0)).int()",
            "in_use": "torch.arange(block_table.shape[1], device=q.device) < pages[:, None]",
            "page_indices": "block_table[in_use]",
            "last_page_lens": "kv_lens - (pages - 1).clamp(min=0) * page_size",
            "cu_seqlens_kv": "pad(kv_lens.cumsum(0), (1, 0)).int()",
        }
    elif form.padded:
        of_k = {"keys": f"k.shape[{theirs.index('s')}]"}
    elif form.packed:
        of_k = {"kv_lens": "cu_seqlens_kv.diff()", "keys": "int(kv_lens.max())"}
    else:
        of_k = {
            "keys": f"k.shape[{theirs.index('s')}]",
            "kv_lens": f"torch.full((batch,), keys, {_INTEGERS})",
        }
    blank = to_theirs("q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)", ours, form.q, copy=True)
    rows = "(heads, len(q))" if form.packed else "(batch, heads, queries)"
    values = {
        **of_q,
        **of_k,
        "heads": f"q.shape[{ours.index('h')}]",
        "kv_heads": f"k.shape[{theirs.index('h')}]",
        "dim": "q.shape[-1]",
        "ones": "torch.ones(1, device=q.device)",
        "no_bias": "q.new_zeros(batch, heads, queries, keys)",
        "all_visible": "q.new_ones(batch, heads, queries, keys, dtype=torch.bool)",
        "all_keys": "q.new_ones(batch, keys, dtype=torch.bool)",
        "buffer": blank,
        "lse_buffer": f"torch.full({rows}, torch.nan, device=q.device)",
    }
    for name in "kv" if form.appends else ():
        values[f"{name}_rows"], values[f"{name}_tokens"] = form.new_rows(f"{name}_new")
    return {name: f"{name} = {value}" for name, value in values.items()} | {"left": _SIDES, "right": _SIDES}
