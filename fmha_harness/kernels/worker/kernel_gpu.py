"""Decides whether a kernel gets the simulated GPU, and surrounds its code with what that takes.

It gets it if the user asks; if it imports Triton, and there is no GPU or `TRITON_INTERPRET` is set; or if
there is no GPU and it asks for CUDA. Our adapters of compiled CUDA libraries never do.
"""

from __future__ import annotations

import builtins
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.claims import Claims
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.protocol import GpuNotes
from fmha_harness.kernels.worker.autotune import Autotuning
from fmha_harness.kernels.worker.ownership import belongs_to_kernel
from fmha_harness.kernels.worker.removed_apis import removed_api
from fmha_harness.results.triton import FileCoverage, write_lines
from fmha_harness.simulator.coverage import Coverage
from fmha_harness.simulator.gpu import INTERPRET, SimulatedGpu, import_triton, outdated_triton
from fmha_harness.simulator.model import simulated_device
from fmha_harness.wording import printable

_ADAPTERS = "fmha_harness.adapters."
_IMPORTS_TRITON = re.compile(rb"^\s*(import|from) triton\b", re.MULTILINE)
_NEEDS_CUDA = re.compile(
    rb"^[^#\n]*(assert\b.*(\.is_cuda|== .cuda)|if not\b.*\.is_cuda.*:\s*raise"
    rb"|device=.cuda|\.cuda\(\)|\.to\(.cuda)",
    re.MULTILINE,
)
_HAS_FALLBACK = b"is_available()"
_ABOUT_CUDA = re.compile(r"CUDA|NVIDIA|\bGPU\b", re.IGNORECASE)


class KernelGpu:
    def __init__(self, options: RunOptions, *, is_adapter: bool = False) -> None:
        self._options, self._is_adapter = options, is_adapter
        self._gpu: SimulatedGpu | None = None
        self._autotuning = Autotuning()
        self._uses_triton = self._is_outdated = False
        self._warnings: list[str] = []

    @property
    def simulated(self) -> str | None:
        return str(self._gpu.device) if self._gpu else None

    def load(self, find: Callable[[], Callable[..., Any]], file: Path | None) -> Callable[..., Any]:
        """`find` imports the kernel, from `file` if that is known."""
        if self._options.simulate or self._source_needs_gpu(file):
            self.simulate()
        before = set(sys.modules)
        try:
            with self.running({}, FmhaArgs(), as_cuda=True):
                function = find()
        except Exception as error:
            if not self.would_mend(error):
                raise
            for name in set(sys.modules) - before:
                if str(getattr(sys.modules[name], "__file__", "")).endswith(".py") and belongs_to_kernel(
                    vars(sys.modules[name])
                ):
                    del sys.modules[name]
            self.simulate()
            return self.load(find, None)
        with suppress(TypeError):
            file = Path(inspect.getfile(inspect.unwrap(function)))
        if self._source_needs_gpu(file):
            self.simulate()
        return function

    def provide_for(self, claims: Claims) -> None:
        if claims.devices == ("cuda",) and not self._is_adapter and not _has_accelerator():
            self.simulate()

    def would_mend(self, error: object) -> bool:
        """Whether what has failed so should be tried again, on the simulated GPU."""
        has_device = self._gpu or self._is_adapter or _has_accelerator()
        return not has_device and bool(_ABOUT_CUDA.search(str(error)))

    def warn(self, warning: str) -> None:
        self._warnings = list(dict.fromkeys([*self._warnings, warning]))

    @contextmanager
    def running(self, tensors: Mapping[str, Tensor], case: FmhaArgs, *, as_cuda: bool) -> Iterator[None]:
        """The kernel may import Triton only now."""
        is_timed = (case.skip_checks or case.runs) and not case.autotune
        original = builtins.__import__

        def enter(*, gpu: bool, autotuning: bool) -> None:
            if gpu and self._gpu:
                stack.enter_context(self._gpu.running(tensors, as_cuda=as_cuda))
            if autotuning and self._uses_triton and not is_timed:
                stack.enter_context(self._autotuning.choosing(case.autotune))

        def importing(name: str, scope: Any = None, *others: Any, **keywords: Any) -> Any:
            is_relative = keywords.get("level") or (len(others) > 2 and others[2])
            if name.partition(".")[0] == "triton" and not (is_relative or self._uses_triton):
                builtins.__import__, had_gpu = original, self.simulated
                try:
                    self._notice_triton(scope or {})
                finally:
                    builtins.__import__ = importing  # type: ignore[assignment]
                enter(gpu=not had_gpu, autotuning=True)
            return original(name, scope, *others, **keywords)

        with ExitStack() as stack:
            enter(gpu=True, autotuning=True)
            if not self._uses_triton:
                builtins.__import__ = importing  # type: ignore[assignment]
                stack.callback(setattr, builtins, "__import__", original)
            try:
                yield
            except Exception as error:
                if advice := removed_api(error):
                    raise SetupError(advice) from None
                raise

    def take_notes(self) -> GpuNotes:
        """Of the calls since the last time."""
        if not self._gpu:
            return GpuNotes(autotune=self._autotuning.take_configurations(), warnings=self._warnings)
        coverage = _by_file(self._gpu.take_coverage())
        return GpuNotes(
            self.simulated,
            self._autotuning.take_configurations(),
            coverage,
            [*self._warnings, *self._gpu.warnings],
        )

    def _notice_triton(self, importer: Mapping[str, Any]) -> None:
        """torch imports it too, for kernels that never use it."""
        if not find_spec("triton"):
            return
        is_adapter = str(importer.get("__name__")).startswith(_ADAPTERS)
        is_kernels = is_adapter if self._is_adapter else belongs_to_kernel(importer)
        if is_kernels and self._triton_needs_simulator():
            self.simulate()
        elif _asks_for_interpreter():
            import_triton()
        self._uses_triton = is_kernels and not self._is_outdated

    def _triton_needs_simulator(self) -> bool:
        """A kernel may import an old Triton and never launch it, so that alone is no error."""
        is_asked = self._options.simulate or _asks_for_interpreter()
        if not is_asked and _has_accelerator():
            return False
        if outdated := outdated_triton():
            if is_asked:
                raise SetupError(f"it {outdated}; upgrade Triton")
            self._is_outdated = True
            self.warn(outdated)
        return not outdated

    def _source_needs_gpu(self, file: Path | None) -> bool:
        if self._gpu or self._is_adapter or not (file and file.suffix == ".py" and file.is_file()):
            return False
        source = file.read_bytes()
        if _IMPORTS_TRITON.search(source) and find_spec("triton"):
            return self._triton_needs_simulator()
        return bool(_NEEDS_CUDA.search(source)) and _HAS_FALLBACK not in source and not _has_accelerator()

    def simulate(self) -> None:
        self._gpu = self._gpu or SimulatedGpu(simulated_device(self._options.mocked))


def _asks_for_interpreter() -> bool:
    return os.environ.get(INTERPRET, "").lower() in ("1", "true", "on", "yes", "y")


def _has_accelerator() -> bool:
    """One that Triton may have a back end for."""
    return any(
        hasattr(torch, name) and getattr(torch, name).is_available() for name in ("cuda", "xpu", "npu")
    )


def _by_file(coverage: Coverage) -> dict[str, FileCoverage]:
    def lines(kind: set[Any], file: str) -> str:
        return write_lines(line.number for line in kind if line.file == file)

    def comparisons(result: bool, file: str) -> str:
        some = sorted(one for one, holds in coverage.compared if holds == result and one.line.file == file)
        return ",".join(" ".join(map(str, (one.line.number, one.relation, *one.constants))) for one in some)

    return {
        printable(file): FileCoverage(
            statements=lines(coverage.statements, file),
            ran=lines(coverage.ran, file),
            masks=lines(coverage.masks, file),
            false_masks=lines(coverage.false_masks, file),
            true=comparisons(True, file),
            false=comparisons(False, file),
        )
        for file in {line.file for line in coverage.statements}
    }
