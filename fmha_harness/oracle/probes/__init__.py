"""Probes: inputs built to expose one kind of fault. Each file here holds some; there is no registry."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from fmha_harness.attention.views import Values
from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.problem import Problem

__all__ = ["Probe", "Values", "all_probes"]


@dataclass(frozen=True, kw_only=True)
class Probe:
    name: str
    build: Callable[[Draw], Values]
    order: int
    exact_q: bool = False
    """Q holds only zeros and powers of two times `Draw.unit`."""
    exact_k: bool = False
    """So does K, which a backward pass may scale in place of Q. Its gradients get a tighter bound."""
    coded: bool = False
    """V follows the position, so the output shows which keys were seen."""
    keeps_scores_small: bool = False
    """The scores that have weight must be small enough for a 16-bit softmax, whatever features add."""
    memory: str = "contiguous"
    """`contiguous`, `strided`, or one of `FAR_PROBES`."""
    is_hostile: bool = False
    """Its values are far from any that a model has."""
    repeats: bool = False
    tests_bias: bool = False
    tests_promises: bool = False
    """What a kernel declares of its calls, such as replay, is tried on this one."""
    on_request: bool = False
    """Runs only when `-x-probe` names it."""
    always: bool = False
    """Runs even on quick cases, and on those that are too large for every probe."""
    applies: Callable[[Problem], bool] = lambda problem: True
    """Whether it has anything to show of such a case."""
    singles_out_keys: bool = False
    """A quick case does without it where the noise has counted each key."""
    gradients: bool = False
    """In a backward case its gradients are checked too."""


@cache
def all_probes() -> dict[str, Probe]:
    modules = [importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)]
    probes = [value for module in modules for value in vars(module).values() if isinstance(value, Probe)]
    return {probe.name: probe for probe in sorted(probes, key=lambda probe: probe.order)}
