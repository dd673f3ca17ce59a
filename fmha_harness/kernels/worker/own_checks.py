"""Tells a kernel's checks of its arguments from its other exceptions.

A check is an `assert`, a `raise` or a `tl.static_assert` in the kernel's own code, or a RuntimeError from its
own compiled extension. It must come before the kernel computes anything, and whatever Q, K and V hold.
"""

from __future__ import annotations

import dis
import linecache
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fmha_harness.kernels.worker.raised_at import is_own, kernel_line, steps, with_causes
from fmha_harness.wording import printable, shortened

CHECKS_ONLY = "fmha_checks_only"
"""A keyword that ends the call where the kernel starts to compute. Its value says whether Triton first
compiles the kernel, for the sake of its static asserts."""
STOPPED = None
"""What such a call returns, unless it ran to its end unseen, as code in NumPy or C++ does."""

_ACCIDENTS = (LookupError, ArithmeticError, NameError, AttributeError, MemoryError, OSError, ImportError)
_ABOUT_THE_DEVICE = re.compile(
    r"out of memory|(CUDA|HIP|CUBLAS|cuDNN)[ _](error|failure|STATUS)|illegal ", re.I
)
_COMPUTING = re.compile(
    r"(__)?r?(matmul|mm|bmm|baddbmm|addmm|einsum|tensordot|linear|softmax|exp2?|logsumexp)_?_?"
    r"|scaled_dot_product_attention|flex_attention"
)
_STATEMENT = re.compile(rb"^[^#\n]*\b(assert|raise|static_assert)\b", re.MULTILINE)


class OwnLimit(NotImplementedError):
    """A check of the kernel's refused the call. The text gives its line."""


class _Computing(BaseException):
    pass


def may_have_checks(files: Iterable[Path]) -> bool:
    return any(
        file.suffix in (".so", ".pickle") or (file.suffix == ".py" and _STATEMENT.search(file.read_bytes()))
        for file in files
    )


def with_own_checks(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same kernel, whose checks raise `OwnLimit`."""

    @wraps(function)
    def checked(q: Tensor, k: Tensor, v: Tensor, /, **features: Any) -> Any:
        if (compiles := features.pop(CHECKS_ONLY, None)) is not None:
            return _until_it_computes(function, (q, k, v), features, compiles=compiles)
        try:
            return function(q, k, v, **features)
        except Exception as error:
            if not (check := failed_check(error, native=True)):
                raise
            raised = error
        try:
            with _zeroed((q, k, v)):
                _until_it_computes(function, (q, k, v), features, compiles=True)
        except OwnLimit as again:
            if str(again) == check:
                raise
        raise raised

    return checked


def failed_check(error: BaseException, *, native: bool = False) -> str | None:
    """Its line and its words, if the exception has the form of a check."""
    if not error.__traceback__:  # the oracle made it
        return None
    *_, last = steps(error)
    *_, innermost = with_causes(error)
    if type(innermost).__name__ != "CompileTimeAssertionFailure":
        if isinstance(error, _ACCIDENTS) or _ABOUT_THE_DEVICE.search(str(error)) or not is_own(last):
            return None
        if error.__context__ is not None:  # it only passes another error on
            return None
        instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
        is_native = native and type(error) is RuntimeError and "CALL" in instruction
        if instruction != "RAISE_VARARGS" and not is_native:
            return None
    if not (line := kernel_line(error)):
        return None
    said = str(getattr(innermost, "error_message", innermost) or "")
    return shortened(printable(f"{line}: {said or linecache.getline(*line)}"), 160)


def is_in_backward(error: BaseException) -> bool:
    return all(step.tb_frame.f_globals is not globals() for step in steps(error))


def _until_it_computes(
    function: Callable[..., Any], qkv: Sequence[Tensor], features: Mapping[str, Any], *, compiles: bool
) -> object:
    mode = _StopAtProducts()
    try:
        with mode, _stopping_at_launches(compiles=compiles):
            function(*qkv, **features)
    except _Computing:
        return STOPPED
    except Exception as error:
        if check := failed_check(error, native=error is not mode.raised):
            raise OwnLimit(check) from None
        return STOPPED  # the launch of this case will show the error
    return True


class _StopAtProducts(TorchFunctionMode):
    raised: Exception | None = None
    """The last error of one of torch's own operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _COMPUTING.fullmatch(getattr(func, "__name__", "")):
            raise _Computing
        try:
            return func(*args, **kwargs or {})
        except Exception as error:
            self.raised = error
            raise


@contextmanager
def _stopping_at_launches(*, compiles: bool) -> Iterator[None]:
    if not (jitted := getattr(sys.modules.get("triton"), "JITFunction", None)):
        yield
        return
    original = jitted.run

    def run(kernel: Any, *args: Any, **keywords: Any) -> None:
        if compiles:
            original(kernel, *args, **keywords | {"warmup": True})
        raise _Computing

    with patch.object(jitted, "run", run):
        yield


@contextmanager
def _zeroed(tensors: Sequence[Tensor]) -> Iterator[None]:
    """In place, since a check may be of their strides."""
    views = [tensor.data for tensor in tensors]
    before = [view.clone() for view in views]
    for view in views:
        view.zero_()
    try:
        yield
    finally:
        for view, values in zip(views, before, strict=True):
            view.copy_(values)
