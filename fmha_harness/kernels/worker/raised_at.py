"""Finds the line of the kernel's own code at which an exception arose."""

from __future__ import annotations

import gc
import inspect
import os
import sys
from collections.abc import Iterator
from functools import cache
from types import TracebackType
from typing import Any, NamedTuple

from fmha_harness.kernels.worker.ownership import belongs_to_kernel
from fmha_harness.wording import printable

_TENSOR_LIBRARIES = ("einops", "einx", "opt_einsum", "beartype", "jaxtyping", "typeguard")
"""Kernels call these as they call torch, so their errors belong to the line that called them."""


class SourceLine(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"


def kernel_line(error: BaseException) -> SourceLine | None:
    """The innermost one. For an error of Triton's compiler, that is the line that it refused."""
    for inner in reversed(list(with_causes(error))):
        source, node = getattr(inner, "src", None), getattr(inner, "node", None)
        if isinstance(source, str) and hasattr(node, "lineno") and (start := _definition(source)):
            return start._replace(number=start.number + getattr(node, "lineno") - 1)  # noqa: B009
    own = [step for step in steps(error) if is_own(step)]
    return SourceLine(own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno) if own else None


def error_text(error: BaseException) -> str:
    """On one line. Triton's compiler puts the function's source before its message."""
    *_, inner = with_causes(error) if hasattr(error, "error_message") else [error]
    text = getattr(inner, "error_message", None) or inner
    return f"{type(error).__name__}: {' '.join(printable(str(text)).split())}".rstrip(": ")


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step:
        yield step
        step = step.tb_next


def is_own(step: TracebackType) -> bool:
    scope = step.tb_frame.f_globals
    return belongs_to_kernel(scope) and str(scope.get("__name__")).partition(".")[0] not in _TENSOR_LIBRARIES


def triton_functions() -> Iterator[Any]:
    """The kernel's own."""
    if jitted := getattr(sys.modules.get("triton"), "JITFunction", None):
        found = (candidate for candidate in gc.get_objects() if issubclass(type(candidate), jitted))
        yield from (function for function in found if belongs_to_kernel(function.fn.__globals__))


@cache
def _definition(source: str) -> SourceLine | None:
    """Triton's errors hold a function's text, but not its file."""
    for function in triton_functions():
        if function.src == source:
            lines, first = inspect.getsourcelines(function.fn)
            decorators = next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
            return SourceLine(function.fn.__code__.co_filename, first + decorators)
    return None
