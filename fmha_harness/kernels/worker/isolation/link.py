"""The oracle's line to the kernel's process."""

from __future__ import annotations

import builtins
import faulthandler
import io
import os
import pickle
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import cloudpickle
import msgspec
import torch
from torch import Tensor

from fmha_harness.errors import SetupError
from fmha_harness.kernels.processes.process import fork
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.wrappers import UnreadKernel
from fmha_harness.kernels.worker.isolation.kernel_side import KernelSide
from fmha_harness.kernels.worker.isolation.memory import Lender
from fmha_harness.kernels.worker.isolation.messages import KernelRequest, Raised, Response, Returned
from fmha_harness.kernels.worker.own_checks import OwnLimit
from fmha_harness.simulator.errors import BadAccess, NotSimulated

Wanted = TypeVar("Wanted")


class Link:
    def __init__(self, name: str, base: Path, options: RunOptions, private: Sequence[int]) -> None:
        """Forks, so it comes before the oracle's import. The kernel gets no `private` descriptor."""
        self._connection, theirs = Pipe()

        def serve() -> None:
            self._connection.close()
            for descriptor in private:
                os.close(descriptor)
            KernelSide(theirs, name, base, options).serve()

        self._process = fork(serve)
        theirs.close()
        assert self._process.pid
        self._exit = os.pidfd_open(self._process.pid)
        self._memory = Lender()
        self._files: list[bytes] = []
        self._versions: dict[str, str] = {}
        self.simulated: str | None = None
        """The name of the GPU, if the kernel's process simulates one."""
        self.marks: set[str] | None = None
        """Where the marks go, of a call that is watched."""

    def close(self) -> None:
        """Lets the kernel's process run its exit handlers."""
        self._connection.close()
        self._end(grace=2)

    def new_files(self) -> list[bytes]:
        files, self._files = self._files, []
        return files

    def versions(self) -> dict[str, str]:
        return self._versions

    def ask(self, wanted: type[Wanted], ask: str, *arguments: Any, also: Sequence[Tensor] = ()) -> Wanted:
        """Afterwards the tensors, and those of `also`, hold whatever the kernel left in and around them."""
        stream = io.BytesIO()
        pickler = _Pickler(stream, self._memory)
        pickler.dump(arguments)
        mirrors = self._memory.mirrors([*pickler.lent, *also])
        for ours, shared in mirrors:
            shared.copy_(ours)
        if on_gpu := any(ours.is_cuda for ours, _ in mirrors):
            torch.cuda.synchronize()
        with suppress(OSError):  # it has died, as we are about to find
            self._connection.send_bytes(
                pickle.dumps(KernelRequest(ask, stream.getvalue(), *self._memory.take_news()))
            )
        try:
            return self.receive(wanted)
        finally:  # a kernel that raises must respect the guards too
            for ours, shared in mirrors:
                ours.copy_(shared)
            if on_gpu:
                torch.cuda.synchronize()

    def receive(self, wanted: type[Wanted]) -> Wanted:
        try:
            if self._connection not in wait([self._connection, self._exit]):
                raise EOFError
            response = msgspec.msgpack.decode(self._connection.recv_bytes(), type=Response)
        except (EOFError, OSError, ValueError):
            self._exit_as_the_kernel_did()
        self._memory.settle(response.freed)
        self._files += response.files
        self._versions |= response.versions
        self.simulated = response.simulated
        if self.marks is not None and isinstance(response.body, Returned | Raised):
            self.marks |= response.body.marks
        if isinstance(response.body, Raised):
            raise _exception(response.body)
        if not isinstance(response.body, wanted):
            self._exit_as_the_kernel_did()
        return response.body

    def _end(self, *, grace: float) -> int:
        """The exit code of the kernel's process, which has `grace` seconds to end by itself."""
        if not wait([self._exit], timeout=grace):
            self._process.kill()
        self._process.join()
        return self._process.exitcode or 0

    def _exit_as_the_kernel_did(self) -> NoReturn:
        """Whoever started us then sees the kernel's end just as they would without isolation."""
        if (code := self._end(grace=1)) < 0:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(OSError):  # SIGKILL has no handler to take away
                signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code or 1)  # with 0, `run` would look like a pass


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, memory: Lender) -> None:
        super().__init__(stream)
        self.lent: list[Tensor] = []
        self._memory = memory

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        self.lent.append(value)
        return self._memory.lend(value), value._version


def _exception(raised: Raised) -> BaseException:
    """One that reads as the kernel's did, and is of the same built-in kind where that matters."""
    if raised.name == BadAccess.__name__:
        return BadAccess(raised.line or "", raised.text)
    for ours in (SetupError, UnreadKernel, OwnLimit, NotSimulated):
        if raised.name == ours.__name__:
            return ours(raised.text)
    is_telling = raised.base in ("NotImplementedError", "MemoryError")
    base = getattr(builtins, raised.base) if is_telling else RuntimeError
    attributes = {
        "kernel_trace": raised.trace,
        "broke_device": raised.broke_device,
        "kernel_line": raised.line,
    }
    error: Exception = type(raised.name, (base,), attributes)(raised.text)
    return error
