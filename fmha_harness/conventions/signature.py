"""A function's parameters, from its signature, an operator's schema or its docstring."""

from __future__ import annotations

import ast
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fmha_harness.conventions.loading import is_name
from fmha_harness.conventions.roles import Slot

_KINDS = {
    "Tensor": "tensor",
    r"[Tt]uple|[Ll]ist|Sequence": "pair",
    r"\bbool\b": "bool",
    r"\bfloat\b": "float",
    r"\b(Sym)?[Ii]nt\b": "int",
    r"\bstr\b": "str",
}


@dataclass(frozen=True)
class Signature:
    slots: tuple[Slot, ...]
    open_ended: bool = False
    """It has `**kwargs`."""


def signature_of(function: Any, otherwise: Signature | None = None) -> Signature:
    """One that can't be read is taken to have Q, K and V, unless `otherwise` says."""
    if isinstance(known := getattr(function, "signature", None), Signature):
        return known
    if isinstance(function, partial) and hasattr(function, "__wrapped__"):  # as `@kernel` leaves a method
        function = function.__wrapped__
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        slots = signature_of(owner.forward).slots[has_context:]
        return Signature(tuple(replace(slot, by_position=True) for slot in slots))
    if isinstance(function, torch.nn.Module):
        function = function.forward
    for read in (_declared, _from_schema, _from_manual, _from_closure):
        with suppress(AttributeError, TypeError, ValueError, SyntaxError, RuntimeError):
            found = read(function)
            if found.slots and all(is_name(slot.name) for slot in found.slots):
                return found
    return otherwise or Signature(tuple(Slot(name, by_position=True) for name in "qkv"), open_ended=True)


def _declared(function: Any) -> Signature:
    parameters = inspect.signature(function).parameters.values()
    slots = [
        replace(
            _slot(p.name, p.default, "" if p.annotation is p.empty else str(p.annotation)),
            by_position=p.kind is p.POSITIONAL_ONLY,
            by_keyword=p.kind is p.KEYWORD_ONLY,
        )
        for p in parameters
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if any(p.kind is p.VAR_POSITIONAL for p in parameters) and not any(slot.required for slot in slots):
        raise ValueError("its tensors have no names")
    return Signature(tuple(slots), any(p.kind is p.VAR_KEYWORD for p in parameters))


def _from_schema(function: Any) -> Signature:
    """Of `torch.ops.library.name`, or of a `custom_op`."""
    overload = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    slots = []
    for argument in overload._schema.arguments:
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        slot = _slot(argument.name, default, str(argument.type))
        slots.append(replace(slot, by_keyword=argument.kwarg_only))
    return Signature(tuple(slots))


def _from_manual(function: Any) -> Signature:
    """torch's builtins and pybind11's functions open their docstrings with a signature."""
    match = re.match(r"\s*[\w.]+\((.*?)\)\s*(->|:?\s*$)", function.__doc__[:4000], re.DOTALL | re.MULTILINE)
    if not match:
        raise ValueError("no signature")
    [definition] = ast.parse(f"def f({match[1]}): pass").body
    assert isinstance(definition, ast.FunctionDef)
    written = definition.args
    names = [*written.posonlyargs, *written.args, *written.kwonlyargs]
    defaults = [None] * (len(names) - len(written.defaults) - len(written.kwonlyargs))
    slots = []
    for name, node in zip(names, [*defaults, *written.defaults, *written.kw_defaults], strict=True):
        default: object = inspect.Parameter.empty if node is None else object()
        with suppress(ValueError):
            default = default if node is None else ast.literal_eval(node)
        slot = _slot(name.arg, default, ast.unparse(name.annotation) if name.annotation else "")
        unnamed = name in written.posonlyargs or bool(re.fullmatch(r"arg\d+", name.arg))
        slots.append(replace(slot, by_position=unnamed, by_keyword=name in written.kwonlyargs))
    return Signature(tuple(slots))


def _from_closure(function: Any) -> Signature:
    """Behind a decorator that does not use `functools.wraps`."""
    [inner] = filter(inspect.isfunction, inspect.getclosurevars(function).nonlocals.values())
    return _declared(inner)


def _slot(name: str, default: object, annotation: str) -> Slot:
    required = default is inspect.Parameter.empty
    described = annotation if required or default is None else f"{annotation} {type(default).__name__}"
    kinds = [kind for pattern, kind in _KINDS.items() if re.search(pattern, described)]
    if "pair" in kinds and not re.search(r"Union|int \|.*[Tt]uple|\] \| int", described):
        kinds = ["pair"]
    is_other = not kinds and not required and default is not None
    return Slot(
        name,
        required,
        _as_code(default),
        kinds[0] if len(kinds) == 1 else ("other" if is_other else "") or None,
    )


def _as_code(value: object) -> str | None:
    """Exact types only: the `repr` of anything else is the kernel's own text."""
    if type(value) in (tuple, list):
        assert isinstance(value, tuple | list)
        return ascii(value) if all(type(part) in (int, type(None)) for part in value) else None
    if type(value) is float:
        return repr(value).replace("inf", "torch.inf").replace("nan", "torch.nan")
    return ascii(value) if type(value) in (type(None), bool, int, str) else None
