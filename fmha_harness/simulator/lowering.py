"""Has Triton's own front end turn one specialization of a kernel into TTIR."""

from __future__ import annotations

import ast
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir, passes
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import JITFunction, KernelInterface

from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.ir import Line, Module, read_module

_TRITON = os.path.dirname(triton.__file__) + os.sep


class Lowered(NamedTuple):
    module: Module
    statements: dict[Line, Line]
    """For each line of the kernel's functions, the first line of its statement."""
    compiled: set[Line]
    """The statements that no compile-time condition left out."""


def front_end(source: Any, backend: Any, options: Any) -> Any:
    """The kernel's module, before any pass."""
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    # Without `debug`, the checks for overflow would be built and then dropped.
    options = replace(options, sanitize_overflow=options.sanitize_overflow and bool(options.debug))
    functions = backend.get_codegen_implementation(options)
    return source.make_ir(backend.target, options, functions, backend.get_module_map(), context)


def lower(source: Any, backend: Any, options: Any) -> Lowered:
    """Block pointers and tensor descriptors become masked loads and stores, by Triton's own passes."""
    if source.fn.is_gluon():
        raise NotSimulated(f"{source.name}: the simulator lacks Gluon")
    with _noting_statements() as visited:
        module = front_end(source, backend, options)
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # up to Triton 3.7
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    for name in ("canonicalizer", "cse", "licm", "symbol_dce"):
        getattr(passes.common, f"add_{name}")(manager)
    manager.run(module, "simulate")
    statements: dict[Line, Line] = {}
    compiled: set[Line] = set()
    for function, numbers in ({other: set[int]() for other in _beside(source.fn)} | visited).items():
        file = function.fn.__code__.co_filename
        if not file.startswith(_TRITON):
            offset, starts = _statements_of(function)
            statements |= {
                Line(file, offset + line): Line(file, offset + start) for line, start in starts.items()
            }
            compiled |= {Line(file, offset + number) for number in numbers}
    return Lowered(read_module(module, _TRITON), statements, compiled)


@contextmanager
def _noting_statements() -> Iterator[dict[Any, set[int]]]:
    """The lines of each function, counted from its `def`, at which the front end has visited a statement."""
    visited: dict[Any, set[int]] = {}
    original = CodeGenerator.visit

    def visit(generator: Any, node: Any) -> Any:
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):  # the front end makes some up
            visited.setdefault(generator.jit_fn, set()).add(node.lineno)
        return original(generator, node)

    CodeGenerator.visit = visit
    try:
        yield visited
    finally:
        CodeGenerator.visit = original


def _beside(kernel: Any) -> Iterator[Any]:
    """The Triton functions of a kernel's file, so that one that is never launched or called shows too."""
    for value in list(kernel.fn.__globals__.values()):
        while isinstance(value, KernelInterface) and not isinstance(value, JITFunction):
            value = value.fn  # an autotuner
        if isinstance(value, JITFunction) and value.fn.__code__.co_filename == kernel.fn.__code__.co_filename:
            yield value


def _statements_of(function: Any) -> tuple[int, dict[int, int]]:
    """The line before its `def`; and for each line from there, the first of its statement."""
    if "_fmha_statements" not in vars(function):
        source, first = inspect.getsourcelines(function.fn)
        decorators = next(at for at, line in enumerate(source) if line.lstrip().startswith("def "))
        starts: dict[int, int] = {}
        for node in ast.walk(function.parse()):  # outer statements come first
            is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if isinstance(node, ast.stmt) and not (is_text or isinstance(node, ast.FunctionDef | ast.Pass)):
                starts |= dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), node.lineno)
        function._fmha_statements = first + decorators - 1, starts
    return function._fmha_statements  # type: ignore[no-any-return]
