"""Watches what a call reaches: the kernel's Python branches, Triton's specializations, and operators.

A path leaves out how often a branch is taken; the code of Python, torch, Triton, JAX, CUTLASS and the
harness; imports, compiling and autotuning, which happen only once; views and copies; and the GPU kernels of
cuBLAS, cub and torch's general operators. A miss in the kernel's own cache is a branch like any other. Only
the first forward call of each shape is watched. Where a debugger or a profiler is in use, its part is done
without.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from fmha_harness.kernels.worker.ownership import belongs_to_kernel

_MOST_STEPS = 200_000
"""A kernel that loops in Python is followed for about a tenth of a second."""
_ONCE_ONLY = {
    ("importlib._bootstrap", "_find_and_load"),
    ("triton.runtime.autotuner", "_bench"),
    ("triton.runtime.jit", "create_binder"),
    ("triton.compiler.compiler", "compile"),
    ("fmha_harness.kernels.worker.autotune", "_tries"),
    ("fmha_harness.simulator.driver", "compile"),
    ("fmha_harness.simulator.driver", "run"),
    ("torch._dynamo.convert_frame", "_compile"),
    ("cutlass.base_dsl.compiler", "_compile"),
    ("cutlass.base_dsl.dsl", "compile_and_cache"),
}
"""What runs within these depends on what ran before and not on the case, or is the simulator's own work."""
_TRITON_LAUNCH = ("triton.runtime.jit", "run")
_FLEX = ("torch.nn.attention.flex_attention", "flex_attention")
_WATCHED_MODULES = {module for module, _ in (*_ONCE_ONLY, _TRITON_LAUNCH, _FLEX)}
_TOOLKITS = {"cutlass", "cuda", "tvm_ffi"}
"""CuTe DSL, and the bindings through which it launches a kernel."""
_PLUMBING = re.compile(r"aten::(alias|slice|select|contiguous|to|view|reshape|expand)$|Mem(cpy|set)")
"""Whether these run follows from strides and sizes of 1, which would split every path many times."""
_LIBRARY_KERNELS = re.compile(
    r"(void |std::enable_if<.*>::type )?"
    r"(at::native::|(at_cuda_detail::)?cub::|cublas|nvjet_|sm\d+_xmma_gemm|(volta|turing|ampere)_\w*gemm"
    r"|cutlass::Kernel2?<cutlass_\d+_|(internal::)?gemv(x::|2[NT]_|NSP_|k1_)|splitKreduce_kernel"
    r"|\(anonymous namespace\)::softmax_warp_)"
)
"""A library chooses among these by size, whoever calls it. That is no choice of the kernel's."""
_PROFILER_FAILED = "the profiler failed: "
_TORCHS_ATTENTION = re.compile(r"aten::\w*attention\w*|flex_attention")

Tracer = Callable[[FrameType, str, Any], Any]


@contextmanager
def watching(marks: set[str], device: torch.device) -> Iterator[None]:
    """Adds a mark for each thing that is reached. A tracer or a profiler that is taken is done without."""
    steps = _Steps(marks)
    with _operators(marks, device, steps.pauses), _branches(marks, steps):
        yield


def torchs_attention(marks: set[str]) -> str | None:
    return max(filter(_TORCHS_ATTENTION.fullmatch, marks), default=None)


def profiler_failure(marks: set[str]) -> str | None:
    """The error, if torch's profiler could not be used. Its interface is private, and so may change."""
    errors = (mark.removeprefix(_PROFILER_FAILED) for mark in marks if mark.startswith(_PROFILER_FAILED))
    return min(errors, default=None)


@contextmanager
def _branches(marks: set[str], steps: _Steps) -> Iterator[None]:
    if sys.gettrace() is not None:  # a debugger's, or coverage's
        yield
        return
    sys._getframe().f_trace_opcodes = True  # Python 3.12 reports no opcodes unless this comes first
    sys.settrace(steps.enter)
    try:
        yield
    finally:
        sys.settrace(None)
        for code, offsets in steps.reached.items():
            place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            marks.update(f"{place}+{offset}" for offset in offsets)


class _Steps:
    """Opcodes, not lines: a dispatcher is often one line, as in `tile = 64 if d > 128 else 128`."""

    def __init__(self, marks: set[str]) -> None:
        self.reached: dict[CodeType, set[int]] = {}
        self.pauses: list[range] = []
        """The nanoseconds that went to work which is done only once."""
        self._marks = marks
        self._left = _MOST_STEPS
        self._paused_at = 0
        self._ignored: set[str | None] = {None}  # generated code has no module

    def enter(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        """A compiler makes millions of calls, so those of a framework must leave at once."""
        module = frame.f_globals.get("__name__")
        if module in self._ignored or self._paused_at:
            return None
        function = (module, frame.f_code.co_name)
        tracer: Tracer | None = None
        if function in _ONCE_ONLY:
            self._paused_at, tracer = time.time_ns(), self._resume
        elif function == _TRITON_LAUNCH:
            tracer = self._specialization
        elif function == _FLEX:
            self._marks.add(_FLEX[1])
        elif self._left > 0 and belongs_to_kernel(frame.f_globals) and not _is_toolkit(module):
            frame.f_trace_opcodes = True
            tracer = self._follow(self.reached.setdefault(frame.f_code, set()))
        elif module not in _WATCHED_MODULES:
            self._ignored.add(module)
        frame.f_trace_lines = False
        return tracer

    def _follow(self, offsets: set[int]) -> Tracer:
        def step(frame: FrameType, event: str, _: Any) -> Tracer:
            if event == "opcode":
                offsets.add(frame.f_lasti)
                self._left -= 1
                if self._left <= 0:
                    frame.f_trace_opcodes = False
            return step

        return step

    def _resume(self, frame: FrameType, event: str, _: Any) -> Tracer:
        if event == "return":
            self.pauses.append(range(self._paused_at, time.time_ns()))
            self._paused_at = 0
        return self._resume

    def _specialization(self, frame: FrameType, event: str, compiled: Any) -> Tracer:
        if event == "return" and compiled is not None:
            self._marks.add(f"triton {getattr(compiled, 'name', '')} {getattr(compiled, 'hash', '')}")
        return self._specialization


def _is_toolkit(module: object) -> bool:
    return str(module).partition(".")[0] in _TOOLKITS


@contextmanager
def _noting_failure(marks: set[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "CUDA error" not in str(error):  # which is the kernel's, and is raised again when its call ends
            marks.add(f"{_PROFILER_FAILED}{type(error).__name__}: {' '.join(str(error).split())[:200]}")


@contextmanager
def _operators(marks: set[str], device: torch.device, pauses: list[range]) -> Iterator[None]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines for each call
    profile = None
    with _noting_failure(marks):
        if not torch._C._autograd._profiler_enabled():
            on_device: dict[str, Any] = {} if device.type == "cpu" else {"use_device": device.type}
            profile = torch.autograd.profiler.profile(use_kineto=True, **on_device).__enter__()
    try:
        yield
    finally:
        if profile:
            with _noting_failure(marks):
                profile.__exit__(None, None, None)
                events = profile.kineto_results.events()
                marks.update(
                    _names([e for e in events if not any(e.start_ns() in pause for pause in pauses)])
                )


def _names(events: list[Any]) -> Iterator[str]:
    """Of torch's operators, those that the kernel called, and the backend that its attention chose."""
    busy_until = 0
    general = {event.correlation_id() for event in events if _is_general_operator(event.name())}
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.duration_ns())):
        name = event.name()
        if name.startswith("aten::"):
            if event.start_ns() < busy_until and not _TORCHS_ATTENTION.fullmatch(name):
                continue
            busy_until = max(busy_until, event.start_ns() + event.duration_ns())
        elif "::" not in name and event.device_type().name == "CPU":
            continue  # the driver's calls and the compiler's notes
        elif event.device_type().name != "CPU" and event.linked_correlation_id() in general:
            continue  # the operator that launched it is its mark
        if not _PLUMBING.match(name) and not _LIBRARY_KERNELS.match(name):
            yield name


def _is_general_operator(name: str) -> bool:
    return name.startswith("aten::") and not _TORCHS_ATTENTION.fullmatch(name)
