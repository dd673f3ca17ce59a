"""The fork server. It never loads the kernel nor touches a GPU, so each worker that it forks starts clean."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from fmha_harness.kernels.processes.fork_server import ForkRequest
from fmha_harness.kernels.processes.reaper import set_mark
from fmha_harness.kernels.worker.loader import preload
from fmha_harness.kernels.worker.serve import serve


def main(descriptor: int, name: str, base: Path, *, isolate: bool) -> None:
    control = socket.socket(fileno=descriptor)
    with suppress(ImportError):  # the worker meets it again, and can report it
        preload(oracle=not isolate)
    while True:
        line, descriptors, *_ = socket.recv_fds(control, 4096, 3)
        while line and not line.endswith(b"\n") and (more := control.recv(4096)):
            line += more
        if not line:
            return
        order = msgspec.json.decode(line, type=ForkRequest)
        if order.poll:
            ended, status = os.waitpid(order.poll, os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        elif answer := os.fork():
            os.setpgid(answer, answer)
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            control.close()
            _work(descriptors, order.mark, name, base, isolate=isolate)
        control.sendall(msgspec.json.encode(answer) + b"\n")


def _work(descriptors: Sequence[int], mark: int, name: str, base: Path, *, isolate: bool) -> NoReturn:
    try:
        os.setpgid(0, 0)
        set_mark(mark)
        _reseed()
        channel, *streams = descriptors
        for standard, stream in enumerate(streams, 1):
            os.dup2(stream, standard)
            os.close(stream)
        serve(channel, name, base, isolate=isolate)
        atexit._run_exitfuncs()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _reseed() -> None:
    """As in a new process. With one state for all workers, a random failure would seem to repeat."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpys := sys.modules.get("numpy.random"):
        numpys.seed()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), isolate="--isolate" in sys.argv[4:])
