"""A kernel in another process, as the oracle calls it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import Claims, Declaration
from fmha_harness.errors import SetupError
from fmha_harness.kernels.python.limits import isolation_refusal
from fmha_harness.kernels.python.protocol import GpuNotes
from fmha_harness.kernels.worker.isolation.link import Link
from fmha_harness.kernels.worker.isolation.messages import Loaded, Other, Refused, Returned, TensorBytes
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject


class IsolatedSubject(Subject):
    is_isolated = True

    def __init__(self, link: Link) -> None:
        self._proxy = _Proxy(link, link.receive(Loaded))
        super().__init__(self._proxy, gpu=self._proxy)

    def refusal(self, case: FmhaArgs) -> str | None:
        return isolation_refusal(case) or super().refusal(case)

    def device(self, case: FmhaArgs) -> torch.device:
        device = super().device(case)
        if device.type not in ("cpu", "cuda"):
            raise SetupError(f"--isolate can't share the memory of {device.type}; leave it out")
        return device

    def call(self, problem: Problem, qkv: Sequence[Tensor], features: Mapping[str, Any]) -> Any:
        self._proxy.seed = features.get("dropout_seed")
        return super().call(problem, qkv, features)

    def capture(
        self, problem: Problem, qkv: Sequence[Tensor], features: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """A CUDA graph can't span two processes, so the call is made again, as on a CPU."""
        return partial(self.call, problem, qkv, features)


class _Proxy:
    """Has the kernel's signature and declaration, and returns what the kernel does."""

    def __init__(self, link: Link, loaded: Loaded) -> None:
        self.seed: int | None = None
        self._link = link
        self._how: tuple[FmhaArgs, bool] = (FmhaArgs(), False)
        parameters = [Parameter(f"_{name}", Parameter.POSITIONAL_ONLY) for name in "qkv"]
        for name, default in loaded.parameters:
            value = Parameter.empty if default is None else ast.literal_eval(default)
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=value))
        self.__signature__ = Signature(parameters)
        claims = replace(Claims.from_json(loaded.claims), objects=ast.literal_eval(loaded.objects))
        self.fmha_declaration = Declaration(
            claims, self._refusal if loaded.refuses else None, loaded.unclaimed
        )

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /, **features: Any) -> Any:
        watch = self._link.marks is not None
        returned = self._link.ask(Returned, "forward", (q, k, v), features, self.seed, watch, *self._how)
        parts = [_value(part) for part in returned.parts]
        traced = [
            at
            for at, part in enumerate(returned.parts)
            if isinstance(part, TensorBytes) and part.requires_grad
        ]
        arguments = [value for value in (q, k, v, *features.values()) if isinstance(value, Tensor)]
        leaves = [tensor for tensor in arguments if tensor.requires_grad]
        if leaves and (traced or returned.tied):
            outputs = [parts[at] for at in traced] + [features[name].clone() for name in returned.tied]
            outputs = _Bridge.apply(partial(self._backward, arguments), outputs, *leaves)  # type: ignore[no-untyped-call]
            for at, output in zip(traced, outputs, strict=False):
                parts[at] = output
            for name, output in zip(returned.tied, outputs[len(traced) :], strict=True):
                features[name].copy_(output)
        return tuple(parts) if returned.is_tuple else parts[0]

    @property
    def simulated(self) -> str | None:
        return self._link.simulated

    @contextmanager
    def running(self, tensors: Mapping[str, Tensor], case: FmhaArgs, *, as_cuda: bool) -> Iterator[None]:
        self._how = case, as_cuda
        yield

    def take_notes(self) -> GpuNotes:
        return self._link.ask(GpuNotes, "notes")

    @contextmanager
    def watching(self, marks: set[str], device: torch.device) -> Iterator[None]:
        self._link.marks = marks
        try:
            yield
        finally:
            self._link.marks = None

    def _backward(self, arguments: Sequence[Tensor], upstream: Sequence[Tensor | None]) -> list[Any]:
        return [*map(_value, self._link.ask(Returned, "backward", upstream, also=arguments).parts)]

    def _refusal(self, case: FmhaArgs) -> str | None:
        return self._link.ask(Refused, "refusal", case).reason


class _Bridge(torch.autograd.Function):
    """Joins our graph to the one in the kernel's process."""

    @staticmethod
    def forward(context: Any, backward: Any, outputs: list[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        context.remote_backward = backward
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
        return (None, None, *context.remote_backward(upstream))


def _value(part: TensorBytes | Other | None) -> Any:
    if isinstance(part, Other):
        return type(part.name, (), {})()
    return None if part is None else part.tensor()
