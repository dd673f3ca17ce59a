"""The program that `ForkServer` starts. It imports what its children need, and then forks one on request.

It never loads a kernel nor touches a GPU, so each child starts clean.
"""

from __future__ import annotations

import importlib
import os
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess

import msgspec

from fmha_harness.kernels.processes.fork_server import ForkRequest
from fmha_harness.kernels.processes.process import fork
from fmha_harness.kernels.processes.reaper import set_mark


def main(descriptor: int, module_name: str, arguments: Sequence[str]) -> None:
    control = socket.socket(fileno=descriptor)
    module = importlib.import_module(module_name)
    with suppress(ImportError):  # a child meets it again, and can report it
        module.before_forks(*arguments)
    children: dict[int, BaseProcess] = {}
    while True:
        line, descriptors, *_ = socket.recv_fds(control, 4096, 3)
        while line and not line.endswith(b"\n") and (more := control.recv(4096)):
            line += more
        if not line:
            os._exit(0)  # without waiting for the children, which are the reaper's to kill
        request = msgspec.json.decode(line, type=ForkRequest)
        if request.poll:
            if (answer := children[request.poll].exitcode) is not None:
                children.pop(request.poll).close()
        else:
            child = fork(partial(_serve, control, descriptors, request.mark, module.serve, arguments))
            assert child.pid
            answer, children[child.pid] = child.pid, child
            os.setpgid(answer, answer)
            for descriptor in descriptors:
                os.close(descriptor)
        control.sendall(msgspec.json.encode(answer) + b"\n")


def _serve(
    control: socket.socket,
    descriptors: Sequence[int],
    mark: int,
    serve: Callable[..., None],
    arguments: Sequence[str],
) -> None:
    control.close()
    os.setpgid(0, 0)
    set_mark(mark)
    _reseed()
    channel, *streams = descriptors
    for standard, stream in enumerate(streams, 1):
        os.dup2(stream, standard)
        os.close(stream)
    os.set_inheritable(channel, False)
    serve(socket.socket(fileno=channel), *arguments)


def _reseed() -> None:
    """As in a new process. With one state for all children, a random failure would seem to repeat."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
