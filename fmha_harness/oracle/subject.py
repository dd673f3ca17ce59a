"""The kernel under test, as the oracle calls it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.parts import OWN_PARAMETERS
from fmha_harness.calling import KernelRaised, running_kernel
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal
from fmha_harness.contract.signature import claimed_parameters, form_of
from fmha_harness.devices.memcheck import caches_cuda_memory
from fmha_harness.errors import SetupError
from fmha_harness.oracle.problem import Problem, resolve_case

if TYPE_CHECKING:
    from fmha_harness.oracle.tampering import TamperGuard

_MEANS_OFF = (None, 0, (None, None), (-1, -1))
_ACCELERATORS = ("cuda", "xpu", "hpu", "npu", "mps")


class Subject:
    def __init__(self, function: Callable[..., Any], guard: TamperGuard | None = None) -> None:
        self.function, self._guard = function, guard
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
            p.name: PARAMETERS[name].off
            for name, p in claimed.items()
            if p.default is p.empty or (p.default not in _MEANS_OFF and not PARAMETERS[name].beside)
        }
        self._encoders = {
            name: partial(form.encode, default=p.default)
            for name, p in claimed.items()
            if (form := form_of(PARAMETERS[name], p.name, p.default))
        }
        self._off |= {claimed[name].name: encode(None) for name, encode in self._encoders.items()}

    def refusal(self, case: FmhaArgs) -> str | None:
        return refusal(case, self.claims) or (self._refuses(case) if self._refuses else None) or None

    def device(self, case: FmhaArgs) -> torch.device:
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
        return resolve_case(case, self.claims, self.device(case))

    def call(self, problem: Problem, qkv: Sequence[torch.Tensor], features: Mapping[str, Any]) -> Any:
        named = self._named(features)
        with self.running(problem, features.get("dropout_seed")):
            return self.function(*qkv, **named)

    @contextmanager
    def running(self, problem: Problem, seed: int | None = None) -> Iterator[None]:
        """Around the kernel's forward or backward pass."""
        with (
            self._guard.around_kernel() if self._guard else nullcontext(),
            running_kernel(problem.device, seed),
        ):
            yield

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
def intercepted(subject: Subject, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Calls `stand_in` in the kernel's place, with exactly the arguments that the kernel would get."""
    original, subject.function = subject.function, stand_in
    try:
        yield
    finally:
        subject.function = original
