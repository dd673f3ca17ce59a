"""A wrapper in the making: conventions, each with its sentence and its share of the code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fmha_harness.conventions.forms import InputLayout
from fmha_harness.conventions.roles import Slot

REVIEW, UNSURE, WRONG = "REVIEW", "COULD NOT TELL", "WRONG"


@dataclass(frozen=True)
class Convention:
    """Only `text` and the reasons may quote the kernel. All else is code of ours."""

    text: str = ""
    flag: str = ""
    passes: Mapping[str, str] = field(default_factory=dict)
    """Code for some of the function's parameters. A later convention overrides an earlier one."""
    takes: Mapping[str, str | None] = field(default_factory=dict)
    """The contract's parameters, with their defaults, where the code does not show them."""
    first: tuple[str, ...] = ()
    """Statements that come before any size is read."""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    lse: tuple[str, ...] = ()
    """Statements that run only if the LSE is wanted."""
    declares: Mapping[str, Any] = field(default_factory=dict)
    refuses: Mapping[str, str] = field(default_factory=dict)
    """Conditions on a case, with their reasons."""
    is_usual: bool = False
    """Whether it only says that a parameter means what the contract would."""


@dataclass(frozen=True)
class OutputConvention:
    pick: str
    """Code for the tensor, such as `result[0]`."""
    pattern: str
    cast: bool = False


@dataclass(frozen=True)
class Draft:
    slots: tuple[Slot, ...]
    form: InputLayout
    tensors: tuple[str, ...]
    """The parameters that take Q, K and V. Two or one, if those are fused."""
    joint: int | None
    output: OutputConvention
    conventions: Mapping[str, Convention]
    copies: bool = True
    """Whether a tensor whose axes are moved is made contiguous."""
    arrays: str = "torch"
    """The module whose arrays the function takes."""

    def knowing(self, topic: str, convention: Convention) -> Draft:
        return replace(self, conventions={**self.conventions, topic: convention})

    @property
    def passes(self) -> dict[str, str]:
        passed = {
            name: code for convention in self.conventions.values() for name, code in convention.passes.items()
        }
        codes = self.form.tensors(len(self.tensors), self.joint, copy=self.copies)
        return passed | dict(zip(self.tensors, codes, strict=True))

    @property
    def in_memory(self) -> dict[str, Any]:
        return {} if self.copies else self.form.in_memory(len(self.tensors), self.joint)

    @property
    def declares(self) -> dict[str, Any]:
        declared = {"layout": self.form.layout, "own_checks": True, **self.form.fixed, **self.in_memory}
        if len(self.tensors) < 3:
            declared["equal_head_dims"] = True
        if len(self.tensors) == 1:
            declared |= {"equal_lengths": True, "group_sizes": (1,)}
        if self.arrays != "torch":
            declared |= {"differentiable": False, "contiguous": self.arrays != "numpy"}
            declared |= {"compiles": True} if self.arrays.startswith("jax") else {}
        return declared | {
            name: v for convention in self.conventions.values() for name, v in convention.declares.items()
        }
