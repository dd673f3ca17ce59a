"""The kernel under test, as the oracle calls it."""

from __future__ import annotations

import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import psutil
import torch

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.attention.parts import OWN_PARAMETERS
from fmha_harness.calling import KernelRaised, running_kernel
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal
from fmha_harness.contract.signature import claimed_parameters, form_of
from fmha_harness.devices.memcheck import caches_cuda_memory
from fmha_harness.errors import SetupError
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.problem import Problem, resolve_case
from fmha_harness.simulator.errors import BadAccess

if TYPE_CHECKING:
    from fmha_harness.oracle.tampering import TamperGuard

_MEANS_OFF = (None, 0, (None, None), (-1, -1))
_ROOM_WHEN_FAR = 7 << 28
"""Bytes: a little less than a far tensor of the narrowest type."""
_ACCELERATORS = ("cuda", "xpu", "hpu", "npu", "mps")


class Gpu(Protocol):
    """The simulated GPU, if the kernel has it, and the choice of Triton's autotuner on any GPU."""

    @property
    def simulated(self) -> str | None:
        """The GPU's name, if it is simulated."""

    def running(
        self, tensors: Mapping[str, torch.Tensor], case: FmhaArgs, *, as_cuda: bool
    ) -> AbstractContextManager[None]: ...

    def take_notes(self) -> Any: ...


class Subject:
    def __init__(
        self, function: Callable[..., Any], guard: TamperGuard | None = None, gpu: Gpu | None = None
    ) -> None:
        self.function, self._guard, self.gpu = function, guard, gpu
        declaration = declaration_of(function)
        self.claims, self._refuses = declaration.claims, declaration.refuses
        self.has_own_limits = self._refuses is not None
        claimed = claimed_parameters(function, declaration.unclaimed)
        self.needed: set[str] = set()
        """The allowances that some case has needed."""
        self.lacking: list[str] = []
        """The declarations that would excuse its failures so far, as far as any would."""
        self.has_confirmed_hint = False
        self.discriminating_failures: list[Problem] | None = None
        """Of the small cases that tell those apart. None until they have been tried."""
        self.needs_out = "out" in self.claims.required
        self.spellings = {name: parameter.name for name, parameter in claimed.items()}
        """The kernel's own name for each parameter that it is given."""
        # A default that means "off" is the kernel's own way to say so, and is left to apply.
        self._off = {
            p.name: None if self.claims.declares(PARAMETERS[name].tensor_if or "") else PARAMETERS[name].off
            for name, p in claimed.items()
            if p.default is p.empty or (p.default not in _MEANS_OFF and not PARAMETERS[name].beside)
        }
        for name, p in claimed.items():  # nor is a scale that would be a tensor
            if p.default is not p.empty and self.claims.declares(PARAMETERS[name].tensor_if or ""):
                self._off.pop(p.name, None)
        self._encoders = {
            name: partial(form.encode, default=p.default)
            for name, p in claimed.items()
            if (form := form_of(PARAMETERS[name], p.name, p.default))
        }
        self._off |= {claimed[name].name: encode(None) for name, encode in self._encoders.items()}

    def refusal(self, case: FmhaArgs) -> str | None:
        return refusal(case, self.claims) or (self._refuses(case) if self._refuses else None) or None

    def is_simulated_cuda(self, case: FmhaArgs) -> bool:
        """Whether the kernel takes this case's tensors to be on a GPU, though they are in the CPU's
        memory."""
        return bool(self.gpu and self.gpu.simulated) and self._takes_cuda(case)

    def _takes_cuda(self, case: FmhaArgs) -> bool:
        chosen = "cpu" if case.force_cpu else case.torch_device
        return chosen == "cuda" if chosen else "cuda" in (self.claims.devices or ("cuda",))

    def device(self, case: FmhaArgs) -> torch.device:
        """Where the tensors really are."""
        if self.is_simulated_cuda(case):
            return torch.device("cpu")
        chosen = "cpu" if case.force_cpu else case.torch_device
        wanted = (chosen,) if chosen else self.claims.devices or (*_ACCELERATORS, "cpu")
        for name in wanted:
            module = getattr(torch, name, None)
            if hasattr(module, "is_available") and torch.get_device_module(name).is_available():
                return torch.device(name)
        raise SetupError(
            f"the kernel needs {' or '.join(wanted)}, which torch {torch.__version__} does not find here; "
            "use a machine and a build of torch that have it"
        )

    def problem(self, case: FmhaArgs) -> Problem:
        claims = self.claims
        if self.is_simulated_cuda(case):
            claims = replace(claims.on_device("cuda"), on=())
        return resolve_case(case, claims, self.device(case))

    def call(self, problem: Problem, qkv: Sequence[torch.Tensor], features: Mapping[str, Any]) -> Any:
        named = self._named(features)
        with self.running(problem, dict(zip("qkv", qkv, strict=True)) | named, features.get("dropout_seed")):
            return self.function(*qkv, **named)

    @contextmanager
    def running(
        self, problem: Problem, arguments: Mapping[str, Any] | None = None, seed: int | None = None
    ) -> Iterator[None]:
        """Around the kernel's forward or backward pass."""
        tensors = {
            name: value for name, value in (arguments or {}).items() if isinstance(value, torch.Tensor)
        }
        case = problem.case
        try:
            with (
                self._guard.around_kernel() if self._guard else nullcontext(),
                _without_huge_copies(problem),
                running_kernel(problem.device, seed),
                self.gpu.running(tensors, case, as_cuda=self._takes_cuda(case))
                if self.gpu
                else nullcontext(),
            ):
                yield
        except KernelRaised as raised:
            if isinstance(raised.__cause__, BadAccess):
                raise Fault("access", str(raised.__cause__), line=raised.__cause__.line) from None
            raise

    def capture(
        self, problem: Problem, qkv: Sequence[torch.Tensor], features: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """The call, to be made again once its tensors hold other values. On CUDA it is a graph."""
        if problem.device.type != "cuda" or not caches_cuda_memory():
            return partial(self.call, problem, qkv, features)
        graph = torch.cuda.CUDAGraph()
        try:
            with self.running(problem), torch.cuda.graph(graph):
                result = self.function(*qkv, **self._named(features))
        except KernelRaised as raised:
            cause = f"{type(raised.__cause__).__name__}: {raised.__cause__}"
            advice = "a replayable kernel can't read a tensor on the host, or wait for the device"
            raise KernelRaised from RuntimeError(
                f"CUDA error while it was captured in a CUDA graph: {advice} ({cause})"
            )

        def replay() -> Any:
            with self.running(problem):
                graph.replay()
            return result

        return replay

    def _named(self, features: Mapping[str, Any]) -> dict[str, Any]:
        named = {
            self.spellings[name]: self._encoders[name](value) if name in self._encoders else value
            for name, value in features.items()
            if name in self.spellings
        }
        return {**self._off, **named, **features.get(OWN_PARAMETERS, {})}


@contextmanager
def _without_huge_copies(problem: Problem) -> Iterator[None]:
    """On a CPU the gigabytes before far elements take no memory, but a copy of them would. So it fails."""
    if problem.case.probe not in FAR_PROBES or problem.device.type != "cpu":
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = psutil.Process().memory_info().data + _ROOM_WHEN_FAR
    limits = [limit for limit in (*before, most) if limit != resource.RLIM_INFINITY]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextmanager
def intercepted(subject: Subject, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Calls `stand_in` in the kernel's place, with exactly the arguments that the kernel would get."""
    original, subject.function = subject.function, stand_in
    try:
        yield
    finally:
        subject.function = original
