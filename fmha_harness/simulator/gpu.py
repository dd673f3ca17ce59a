"""The simulated GPU of this process."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from torch import Tensor

from fmha_harness.devices.device import Device
from fmha_harness.simulator.coverage import Coverage
from fmha_harness.simulator.cuda import applied, patches
from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.model import Model
from fmha_harness.simulator.placement import CudaMode
from fmha_harness.simulator.state import State
from fmha_harness.wording import shortened

INTERPRET = "TRITON_INTERPRET"
OLDEST_TRITON = (3, 7)
_PROGRAMS = Path(__file__).parent / "programs"
_NEEDS_REAL_CUDA = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|with arguments from the 'CPU' backend|CUDA driver|libcuda\.so"
    r"|not linked with support for cuda|ATen_cuda|CUDA_HOME|CPU Generator does not use offset"
)
_CHECK_IN_CPP = re.compile(r"must be (on|a) CUDA|is_cuda\(\) to be true", re.IGNORECASE)


class SimulatedGpu:
    def __init__(self, device: Device, *, refuses_mixing: bool = False) -> None:
        """With `refuses_mixing`, an operator raises if it gets tensors of both the host and the GPU."""
        self.device, self._state = device, State(Model.of(device))
        self._mode = CudaMode(self._state, refuses_mixing=refuses_mixing)
        self._patches = patches(self._mode, self._state)
        if find_spec("triton") and not outdated_triton():
            import_module(f"{__package__}.driver").Driver(self._state).install()

    @contextmanager
    def running(self, tensors: Mapping[str, Tensor], *, as_cuda: bool = True) -> Iterator[None]:
        """Around a kernel's code, which has been given these tensors. It raises `BadAccess` or
        `NotSimulated`.

        Unless it runs `as_cuda`, the code sees CPU tensors, as it would under Triton's interpreter.
        """
        self._state.known.note_given(tensors)
        with ExitStack() as stack:
            stack.callback(setattr, self._state, "is_cuda", self._state.is_cuda)
            self._state.is_cuda = as_cuda
            if as_cuda:
                stack.enter_context(applied(self._patches))
                stack.enter_context(self._mode)
                stack.enter_context(_with_nvidia_smi(self._state.model))
            try:
                yield
            except Exception as error:
                text = " ".join(str(error).split())
                is_check = type(error) is RuntimeError and _CHECK_IN_CPP.search(text)
                if as_cuda and (is_check or _NEEDS_REAL_CUDA.search(text)):
                    raise NotSimulated(
                        "the simulator can't run compiled CUDA code, or torch's operators for CUDA alone: "
                        f"{shortened(text)}"
                    ) from error
                raise

    def take_coverage(self) -> Coverage:
        """Since the last time."""
        coverage, self._state.coverage = self._state.coverage, Coverage()
        return coverage

    @property
    def warnings(self) -> list[str]:
        return list(self._state.warnings)


@contextmanager
def _with_nvidia_smi(model: Model) -> Iterator[None]:
    """Last on the path, and only for NVIDIA's models."""
    before = os.environ.get("PATH", os.defpath)
    with_ours = f"{before}{os.pathsep}{_PROGRAMS}" if model.name.startswith("NVIDIA") else before
    os.environ.update(PATH=with_ours, FMHA_SIMULATED_NAME=model.name)
    try:
        yield
    finally:
        if os.environ.get("PATH") == with_ours:  # or the kernel has set its own
            os.environ["PATH"] = before


def import_triton() -> ModuleType:
    """Its interpreter stays off, whoever asks for it. The kernel's own code still sees the variable."""
    asked = os.environ.pop(INTERPRET, None)
    try:
        triton = import_module("triton")
    finally:
        if asked is not None:
            os.environ[INTERPRET] = asked
    if hasattr(triton, "knobs"):  # from Triton 3.4
        vars(triton.knobs.runtime)["interpret"] = False
    return triton


def outdated_triton() -> str | None:
    """What to tell the user, if the installed Triton is too old to be simulated."""
    version = getattr(import_triton(), "__version__", "0")
    if tuple(map(int, version.split(".")[:2])) >= OLDEST_TRITON:
        return None
    return (
        f"imports Triton {version}, but the simulated GPU needs {'.'.join(map(str, OLDEST_TRITON))} or newer"
    )
