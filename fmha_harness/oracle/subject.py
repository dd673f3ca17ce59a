"""The kernel under test, as the oracle calls it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.parts import OWN_PARAMETERS
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal
from fmha_harness.contract.signature import claimed_parameters
from fmha_harness.devices.memcheck import caches_cuda_memory
from fmha_harness.errors import SetupError
from fmha_harness.oracle.problem import Problem, spell_out

_MEANS_OFF = (None, 0, (None, None), (-1, -1))
_ACCELERATORS = ("cuda", "xpu", "hpu", "npu", "mps")


class KernelRaised(Exception):
    """Its cause is the kernel's exception, as opposed to one of ours."""

    hint: str | None = None
    """A declaration under which the case would pass."""


class Subject:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        declaration = declaration_of(function)
        self.claims, self._refuses = declaration.claims, declaration.refuses
        self.has_own_limits = self._refuses is not None
        claimed = claimed_parameters(function, declaration.unclaimed)
        self.needed: set[str] = set()
        """The allowances that some case has needed."""
        self.lacking: list[str] = []
        """The declarations that would excuse its failures so far, as far as any would."""
        self.telling_failures: list[Problem] | None = None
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
        return spell_out(case, self.claims, self.device(case))

    def call(self, problem: Problem, qkv: Sequence[torch.Tensor], features: Mapping[str, Any]) -> Any:
        if "dropout_seed" in features:
            _seed_torch(problem.device, features["dropout_seed"])
        with running(problem.device, qkv[0]):
            return self.function(*qkv, **self._named(features))

    def capture(
        self, problem: Problem, qkv: Sequence[torch.Tensor], features: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """The call, to be made again once its tensors hold other values. On CUDA it is a graph."""
        if problem.device.type != "cuda" or not caches_cuda_memory():
            return partial(self.call, problem, qkv, features)
        graph = torch.cuda.CUDAGraph()
        try:
            with running(problem.device, qkv[0]), torch.cuda.graph(graph):
                result = self.function(*qkv, **self._named(features))
        except KernelRaised as raised:
            cause = f"{type(raised.__cause__).__name__}: {raised.__cause__}"
            advice = "a replayable kernel can't read a tensor on the host, or wait for the device"
            raise KernelRaised from RuntimeError(
                f"CUDA error while it was captured in a CUDA graph: {advice} ({cause})"
            )

        def replay() -> Any:
            with running(problem.device, qkv[0]):
                graph.replay()
            return result

        return replay

    def _named(self, features: Mapping[str, Any]) -> dict[str, Any]:
        named = {self.spellings[name]: value for name, value in features.items() if name in self.spellings}
        return {**self._off, **named, **features.get(OWN_PARAMETERS, {})}


@contextmanager
def running(device: torch.device, q: torch.Tensor) -> Iterator[None]:
    """Around the kernel's code. Waits for the device, so that an asynchronous error is charged to it."""
    try:
        with _poisoned_allocations(device, q):
            yield
        synchronize(device)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit too
        raise KernelRaised from error


def _seed_torch(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` would also record a stack trace for each accelerator that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed(seed)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).synchronize()


@contextmanager
def _poisoned_allocations(device: torch.device, q: torch.Tensor) -> Iterator[None]:
    """Makes the kernel's own `torch.empty` hold NaN, so that an unwritten element can't be right by luck."""
    if device.type != "cpu":
        # The caching allocator hands this block out again. Deterministic mode would change the kernels.
        torch.full((q.numel() * q.element_size(),), 0xFF, dtype=torch.uint8, device=device)
        yield
        return
    # The public switch also imports the compiler, which takes seconds.
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
