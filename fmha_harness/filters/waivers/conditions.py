"""The terms of a waiver's `when`. Reading one raises ValueError with the reason."""

from __future__ import annotations

import glob
import operator
import os
import re
import reprlib
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fmha_harness.attention.spelling import Choice, Integer, Lengths, Real, Spelling, Switch, Valued
from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.devices.catalogue import find_device, is_architecture, is_model
from fmha_harness.devices.device import Device
from fmha_harness.errors import HarnessError, suggest

_SPELLINGS = {
    name: spelling
    for name, spelling in (FmhcaArgs.table.spellings | FmhaArgs.table.spellings).items()
    if isinstance(spelling, Switch | Choice | Valued) and not isinstance(spelling, Lengths)
}
FIELDS = ("gpu", "kernel", *_SPELLINGS)
_FOLLOWS = {"head_dim_v": "head_dim", "seq_len_q": "seq_len", "num_kv_heads": "num_head"}
_OPERATORS = {">=": operator.ge, "<=": operator.le, "!=": operator.ne, ">": operator.gt, "<": operator.lt}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


class NamedKernel(Protocol):
    """All that a waiver knows of a kernel."""

    @property
    def names(self) -> Sequence[str]: ...


class Choices(NamedTuple):
    """A test of one value, and its canonical spelling."""

    text: str
    accepts: Callable[[Any], bool]


class Term(NamedTuple):
    field: str
    choices: list[Choices]

    def holds(self, case: Case, device: Device, kernel: NamedKernel) -> bool:
        value = device if self.field == "gpu" else kernel if self.field == "kernel" else self._of(case)
        return any(choice.accepts(value) for choice in self.choices)

    def _of(self, case: Case) -> Any:
        if self.field == "seq_len_kv":
            return case.as_fmha().seq_len
        problem = case if self.field in case._fields else case.as_fmha()
        value = getattr(problem, self.field)
        return getattr(problem, _FOLLOWS[self.field]) if value is None and self.field in _FOLLOWS else value

    def __str__(self) -> str:
        return f"{self.field}={'/'.join(choice.text for choice in self.choices)}"


def read_term(field: str, value: object, root: Path) -> Term:
    """A kernel's relative path is tried as it is, and from `root`."""
    values = value if isinstance(value, list) else [value]
    if not values:
        raise ValueError(f"{field} is an empty list, which matches nothing; give a value or remove it")
    choices = []
    for item in values:
        try:
            if not isinstance(item, str | int | float):
                raise ValueError("must be a value, a comparison such as '>= 128', or a list of them")
            choices.append(_read_choice(field, str(item).strip(), root))
        except (ValueError, HarnessError) as reason:
            raise ValueError(f"{field} = {reprlib.repr(item)}: {reason}") from None
    return Term(field, choices)


def _read_choice(field: str, text: str, root: Path) -> Choices:
    if text.startswith(tuple(_OPERATORS)):
        limits = [_read_limit(field, part.strip(), root) for part in text.split(",")]
        return Choices(
            ",".join(limit.text for limit in limits), lambda value: all(it.accepts(value) for it in limits)
        )
    if field == "kernel":
        return _read_kernel(text, root)
    if field == "gpu":
        gpu = find_device(text)
        if is_architecture(text):
            return Choices(gpu.arch, lambda device: device.compute_cap == gpu.compute_cap)
        return Choices(gpu.name, lambda device: is_model(device, gpu))
    unset = text.lower() == "none" and FmhaArgs.table.defaults.get(field, 0) is None and field not in _FOLLOWS
    wanted = None if unset else _read_value(_SPELLINGS[field], text)
    return Choices(str(wanted).lower(), lambda value: value == wanted)


def _read_kernel(text: str, root: Path) -> Choices:
    if not text or text.startswith("="):
        raise ValueError("give a kernel's name, its path or a glob, or `!=` before one of those")
    typed = os.path.expanduser(text.replace("\\", "/"))
    places = (typed, os.path.join(glob.escape(str(root.absolute())), typed))
    patterns = [_folded(place) + function for place in places for function in ("", ":*")]

    @cache
    def is_named(name: str) -> bool:
        return any(fnmatchcase(_folded(name), pattern) for pattern in patterns)

    return Choices(text, lambda kernel: any(map(is_named, kernel.names)))


def _folded(path: str) -> str:
    return os.path.normpath(path).lower()


def _read_limit(field: str, text: str, root: Path) -> Choices:
    found = re.fullmatch(r"([<>!]=|[<>])(.*)", text, re.DOTALL)
    if not found:
        raise ValueError("each part of a range needs one of >=, <=, >, < and !=, as in '> 64, <= 128'")
    compare, bound = _OPERATORS[found[1]], found[2].strip()
    if found[1] == "!=":
        other = _read_choice(field, bound.lstrip("<>!="), root)
        return Choices(f"!={other.text}", lambda value: not other.accepts(value))
    if field == "gpu":
        gpu = find_device(bound)
        return Choices(
            found[1] + gpu.arch, lambda device: device.is_gpu and compare(device.compute_cap, gpu.compute_cap)
        )
    spelling = _SPELLINGS.get(field)
    if not isinstance(spelling, Integer | Real):
        raise ValueError("only numbers and GPUs have an order; list the values")
    number = spelling.read(bound)
    return Choices(f"{found[1]}{number}", lambda value: value is not None and compare(value, number))


def _read_value(spelling: Spelling, text: str) -> Any:
    word = text.lower()
    if isinstance(spelling, Switch):
        if word not in _TRUTHS:
            raise ValueError(f"must be true or false; {suggest(word, ['true', 'false'])}")
        return _TRUTHS[word]
    return spelling.check(spelling.read(word) if isinstance(spelling, Valued) else word.replace("-", "_"))
