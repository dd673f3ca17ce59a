"""Reads a kernel's parameters as those of the contract."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.parts import Form, Parameter
from fmha_harness.errors import HarnessError


class ForeignSignature(HarnessError):
    """The kernel can't be called as the contract says."""


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those after q, k and v. `**kwargs` claims nothing."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise ForeignSignature(
            "its signature can't be read; wrap it: def attention(q, k, v, scale): ..."
        ) from None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) < 3 or isinstance(function, type):
        raise ForeignSignature("its first three parameters must be q, k and v")
    if any(p.kind is p.POSITIONAL_ONLY and p.default is p.empty for p in positional[3:]):
        raise ForeignSignature("it must take keywords after q, k and v")
    return [p for p in parameters[3:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def claimed_parameters(
    function: Callable[..., Any], unclaimed: Collection[str]
) -> dict[str, inspect.Parameter]:
    """By their names in the contract. The contract's own spelling comes before any other."""
    own = {p.name: p for p in named_parameters(function) if p.name not in unclaimed}
    found: dict[str, inspect.Parameter] = {}
    for name, parameter in PARAMETERS.items():
        for given in (own[spelling] for spelling in parameter.names if spelling in own):
            if given.name in (name, *parameter.spellings) or form_of(parameter, given.name, given.default):
                found.setdefault(name, given)
    return {name: found[name] for name in found if all(other in found for other in PARAMETERS[name].beside)}


def form_of(parameter: Parameter, name: str, example: object) -> Form | None:
    """The library's form in which a parameter of this name takes the value. `example` may be its default."""
    example = None if example is inspect.Parameter.empty else example
    return next((form for form in parameter.forms if name in form.names and form.fits(example)), None)
