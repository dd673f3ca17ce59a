"""Where, in what a function returns, its output or its LSE may be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fmha_harness.conventions.axes import shape_of
from fmha_harness.conventions.draft import OutputConvention
from fmha_harness.conventions.forms import InputLayout
from fmha_harness.conventions.loading import is_name

_DENSE = ("b h s d", "b s h d", "s b h d", "bh s d", "b s hd", "s b hd", "bs h d", "b h d", "b hd")
_PACKED = ("t h d", "t hd", "h t d")


def tensors_in(value: Any, code: str = "result", depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    """Each with the code that picks it."""
    parts: list[tuple[str, Any]] = []
    if isinstance(value, Tensor):
        yield code, value
    elif isinstance(value, tuple | list):
        parts = [(f"[{at}]", part) for at, part in enumerate(value[:16])]
    elif isinstance(value, Mapping):
        parts = [(f"[{key!a}]", part) for key, part in value.items() if type(key) is str]
    elif dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        names = getattr(value, "__dataclass_fields__", None) or vars(value)
        parts = [(f".{name}", getattr(value, name, None)) for name in names if is_name(name)]
    for step, part in parts if depth else ():
        yield from tensors_in(part, code + step, depth - 1)


def outputs_in(result: Any, form: InputLayout, sizes: Mapping[str, int]) -> Iterator[OutputConvention]:
    patterns = dict.fromkeys((form.q, *(_PACKED if form.packed else _DENSE)))
    for pick, tensor in tensors_in(result):
        if form.grouped and tensor.dim() == 5:
            axis = form.q.split().index("h")
            pick, tensor = f"{pick}.flatten({axis}, {axis + 1})", tensor.flatten(axis, axis + 1)
        for pattern in patterns:
            is_whole = pattern == form.q or form.packed or "s" in pattern or "s" not in form.q
            if is_whole and tensor.shape == shape_of(pattern, sizes):
                yield OutputConvention(pick, pattern)
