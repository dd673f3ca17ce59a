"""Tells the test functions that put cases to a kernel from a project's other tests."""

from __future__ import annotations

import ast
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import pytest

from fmha_harness.api.harness import fmha_harness
from fmha_harness.cases.args import Case

_OUR_PARAMETERS = frozenset({"fmha_arg", "dryrun"})


def is_kernel_function(function: Callable[..., Any], parameters: Iterable[str]) -> bool:
    return not _OUR_PARAMETERS.isdisjoint(parameters) or _reaches_harness(function)


def case_parameter(item: pytest.Item) -> Case | None:
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value for value in values if isinstance(value, Case)), None)


@cache
def _reaches_harness(test: Callable[..., Any]) -> bool:
    """Whether the test names `fmha_harness`, itself or through functions of its own file."""
    first = inspect.unwrap(getattr(test, "__func__", test))
    functions = [first] if inspect.isfunction(first) else []
    for function in functions:  # grows as helpers are found
        for value in _named_in(function):
            if value is fmha_harness:
                return True
            if inspect.isfunction(value) and value.__module__ == first.__module__ and value not in functions:
                functions.append(value)
    return False


def _named_in(function: FunctionType) -> Iterator[object]:
    code = function.__code__
    for node in _definitions(code.co_filename).get(code.co_firstlineno, ()):
        match node:
            case ast.Name(name) if name not in code.co_varnames:
                yield function.__globals__.get(name)
            # The package has the function's name, and a test that only imports it launches nothing.
            case ast.Attribute(attr="fmha_harness"):
                yield fmha_harness
            case ast.ImportFrom(names=names) if any(each.name == "fmha_harness" for each in names):
                yield fmha_harness


@lru_cache(maxsize=8)
def _definitions(file: str) -> dict[int, list[ast.AST]]:
    """The nodes of each function of a file, by the line that its code starts on."""
    linecache.checkcache(file)
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(start, []).extend(ast.walk(node))
    return found
