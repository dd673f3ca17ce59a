"""Tells the test functions that put cases to a kernel from a project's other tests."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType
from typing import Any

import pytest

from fmha_harness.api.harness import fmha_harness
from fmha_harness.cases.args import Case

_OUR_PARAMETERS = frozenset({"fmha_arg", "dryrun"})
_FROM_A_MODULE = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
"""The package has the function's name, and a test that only imports it launches nothing."""


def is_kernel_function(function: Callable[..., Any], parameters: Iterable[str]) -> bool:
    return not _OUR_PARAMETERS.isdisjoint(parameters) or _reaches_harness(function)


def case_parameter(item: pytest.Item) -> Case | None:
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value for value in values if isinstance(value, Case)), None)


@cache
def _reaches_harness(test: Callable[..., Any]) -> bool:
    """Whether the test names `fmha_harness`, itself or through functions of its own file."""
    first = inspect.unwrap(getattr(test, "__func__", test))
    pending, seen = [first] if inspect.isfunction(first) else [], {first}
    while pending:
        function = pending.pop()
        for step in _instructions(function.__code__):
            value = function.__globals__.get(step.argval) if step.opname == "LOAD_GLOBAL" else None
            if value is fmha_harness or (step.opname in _FROM_A_MODULE and step.argval == "fmha_harness"):
                return True
            if inspect.isfunction(value) and value.__module__ == first.__module__ and value not in seen:
                seen.add(value)
                pending.append(value)
    return False


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
