"""Reads a kernel's parameters as those of the contract."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.errors import HarnessError


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those after q, k and v. `**kwargs` claims nothing."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise HarnessError(
            "its signature can't be read; wrap it: def attention(q, k, v, scale): ..."
        ) from None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) < 3:
        raise HarnessError("its first three parameters must be q, k and v")
    return [p for p in parameters[3:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def claimed_parameters(
    function: Callable[..., Any], unclaimed: Collection[str]
) -> dict[str, inspect.Parameter]:
    """By their names in the contract. The contract's own spelling comes before any other."""
    own = {p.name: p for p in named_parameters(function) if p.name not in unclaimed}
    found = {}
    for name, parameter in PARAMETERS.items():
        if spelt := next((spelling for spelling in (name, *parameter.spellings) if spelling in own), None):
            found[name] = own[spelt]
    return {name: found[name] for name in found if all(other in found for other in PARAMETERS[name].beside)}
