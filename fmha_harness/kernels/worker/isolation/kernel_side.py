"""The kernel's process. Nothing here imports the oracle."""

from __future__ import annotations

import ast
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from fmha_harness.calling import KernelRaised, running_kernel
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.signature import named_parameters
from fmha_harness.errors import HarnessError, SetupError
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.protocol import GpuNotes
from fmha_harness.kernels.worker.isolation.memory import Borrower
from fmha_harness.kernels.worker.isolation.messages import (
    KernelRequest,
    Loaded,
    Other,
    Raised,
    Refused,
    Response,
    Returned,
    TensorBytes,
)
from fmha_harness.kernels.worker.kernel_gpu import KernelGpu
from fmha_harness.kernels.worker.loader import load_function, loading
from fmha_harness.kernels.worker.ownership import kernel_trace
from fmha_harness.kernels.worker.provenance import Provenance
from fmha_harness.kernels.worker.raised_at import kernel_line
from fmha_harness.kernels.worker.watch import watching
from fmha_harness.simulator.errors import BadAccess
from fmha_harness.wording import printable


class KernelSide:
    def __init__(self, connection: Connection, name: str, base: Path, options: RunOptions) -> None:
        self._options = options
        self._gpu = KernelGpu(options)
        self._connection, self._name, self._base = connection, name, base
        self._provenance, self._memory, self._pid = Provenance(), Borrower(), os.getpid()
        self._marks: set[str] = set()
        self._graph: tuple[list[Tensor], list[Tensor]] = ([], [])
        """The outputs and the leaves of the last call."""

    def serve(self) -> None:
        self._respond(self._load)
        while True:
            try:
                request: KernelRequest = pickle.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                return
            self._respond(lambda: self._answer(request))  # noqa: B023 - it is called at once

    def _respond(self, work: Callable[[], Loaded | Returned | Refused]) -> None:
        self._marks = set()
        try:
            body: Loaded | Returned | Refused | Raised | GpuNotes = work()
        except BaseException as raised:  # sys.exit too
            error = raised.__cause__ if isinstance(raised, KernelRaised) and raised.__cause__ else raised
            base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            text, trace = printable(str(error)), printable(kernel_trace(error))
            text, line = (
                (error.text, error.line) if isinstance(error, BadAccess) else (text, kernel_line(error))
            )
            where = printable(str(line)) if line else None
            body = Raised(type(error).__name__, base.__name__, text, trace, _is_broken(), self._marks, where)
        if os.getpid() != self._pid:  # the kernel forked, and both halves came back
            os._exit(0)
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        versions = self._provenance.versions() if isinstance(body, Loaded) else {}
        response = Response(
            body, self._provenance.new_files(), versions, self._memory.take_freed(), self._gpu.simulated
        )
        self._connection.send_bytes(msgspec.msgpack.encode(response))

    def _answer(self, request: KernelRequest) -> Returned | Refused:
        self._memory.update(request.new_slots, request.released)
        unpickler = _Unpickler(io.BytesIO(request.arguments))
        unpickler.memory = self._memory
        body: Returned | Refused = getattr(self, request.ask)(*unpickler.load())
        return body

    def _load(self) -> Loaded:
        with loading(self._name):
            self._function, self._gpu = load_function(self._name, self._base, self._options)
            self._declaration = declaration = declaration_of(self._function)
            objects = dict(declaration.claims.objects)
            if code := [name for name, value in objects.items() if _literal(value) is None]:
                raise HarnessError(
                    f"its {code[0]}= is more than plain data, and the oracle would have to run the kernel's "
                    "code; leave out --isolate"
                )
        parameters = [
            (p.name, None if p.default is inspect.Parameter.empty else _literal(p.default) or "...")
            for p in named_parameters(self._function)
        ]
        refuses = declaration.refuses is not None
        return Loaded(declaration.claims.to_json(), repr(objects), declaration.unclaimed, parameters, refuses)

    def refusal(self, case: FmhaArgs) -> Refused:
        assert self._declaration.refuses
        try:
            reason = self._declaration.refuses(case)
        except Exception as error:
            raise SetupError(f"the kernel's `refuses` raised {error!r}; mend it") from None
        return Refused(printable(str(reason)) if reason else None)

    def forward(
        self,
        qkv: Sequence[Tensor],
        features: dict[str, Any],
        seed: int | None,
        watch: bool,
        case: FmhaArgs,
        as_cuda: bool,
    ) -> Returned:
        self._graph, device = ([], []), qkv[0].device
        tensors = {name: value for name, value in features.items() if isinstance(value, Tensor)}
        leaves = [tensor for tensor in (*qkv, *tensors.values()) if tensor.requires_grad]
        self._on_gpu = partial(self._gpu.running, case=case, as_cuda=as_cuda)
        with (
            running_kernel(device, seed),
            self._on_gpu(dict(zip("qkv", qkv, strict=True)) | tensors),
            watching(self._marks, device) if watch else nullcontext(),
        ):
            result = self._function(*qkv, **features)
        is_tuple = isinstance(result, tuple | list)
        parts = list(result) if is_tuple else [result]
        tied = {name: tensor for name, tensor in tensors.items() if tensor.grad_fn}
        traced = [
            part for part in (*parts, *tied.values()) if isinstance(part, Tensor) and part.requires_grad
        ]
        self._graph = (traced, leaves)
        return Returned([*map(_plain, parts)], is_tuple, list(tied), self._marks)

    def notes(self) -> GpuNotes:
        return self._gpu.take_notes()

    def backward(self, upstream: Sequence[Tensor | None]) -> Returned:
        traced, leaves = self._graph
        outputs = [output for output, given in zip(traced, upstream, strict=True) if given is not None]
        given = [gradient for gradient in upstream if gradient is not None]
        with running_kernel(leaves[0].device), self._on_gpu({"the gradient of the output": given[0]}):
            gradients = torch.autograd.grad(outputs, leaves, given, allow_unused=True)
        return Returned([*map(_plain, gradients)])


class _Unpickler(pickle.Unpickler):
    memory: Borrower

    def persistent_load(self, lent: Any) -> Tensor:
        return self.memory.tensor(*lent)


def _is_broken() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _plain(value: object) -> TensorBytes | Other | None:
    if isinstance(value, Tensor):
        return TensorBytes.of(value)
    return None if value is None else Other(type(value).__name__)


def _literal(value: object) -> str | None:
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else None
    except (ValueError, SyntaxError):
        return None
