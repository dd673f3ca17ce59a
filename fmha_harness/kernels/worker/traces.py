"""Tracebacks for a report."""

import traceback
from types import TracebackType

from fmha_harness.kernels.worker.ownership import is_kernels

_END = 4000


def kernel_trace(error: BaseException) -> str:
    """From the kernel's own first frame."""
    frames = error.__traceback__
    while frames and not is_kernels(frames.tb_frame.f_globals):
        frames = frames.tb_next
    return trace_from(error, frames)


def trace_from(error: BaseException, frames: TracebackType | None) -> str:
    trace = "".join(traceback.format_exception(type(error), error, frames))
    if (excess := len(trace) - 2 * _END) > 0:  # a compiler's error ends in pages of generated code
        return f"{trace[:_END]}\n[{excess} characters left out]\n{trace[-_END:]}"
    return trace
