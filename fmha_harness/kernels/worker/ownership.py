"""Tells the kernel's own code from Python's, from a framework's and from ours, also in a traceback."""

import sys
import traceback
from collections.abc import Mapping
from types import TracebackType
from typing import Any

FRAMEWORKS = frozenset({"torch", "torchgen", "functorch", "numpy", "triton", "jax", "jaxlib", "onnxruntime"})
"""Kernels are written in these. They are too large to read, and are known by what pip installed."""
_HARNESS = __name__.partition(".")[0]
_LEFT_OUT = FRAMEWORKS | {_HARNESS, "ml_dtypes", "onnx", "sympy", "typing_extensions", "msgspec"}


def is_stdlib(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith("namedtuple_")


def belongs_to_kernel(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the kernel's own code. An adapter is a kernel."""
    module = str(namespace.get("__name__", ""))
    if module.startswith(f"{_HARNESS}.adapters."):
        return True
    return not is_stdlib(module) and module.partition(".")[0] not in _LEFT_OUT


_END = 4000


def kernel_trace(error: BaseException) -> str:
    """From the kernel's own first frame."""
    frames = error.__traceback__
    while frames and not belongs_to_kernel(frames.tb_frame.f_globals):
        frames = frames.tb_next
    return trace_from(error, frames)


def trace_from(error: BaseException, frames: TracebackType | None) -> str:
    trace = "".join(traceback.format_exception(type(error), error, frames))
    if (excess := len(trace) - 2 * _END) > 0:  # a compiler's error ends in pages of generated code
        return f"{trace[:_END]}\n[{excess} characters left out]\n{trace[-_END:]}"
    return trace
