"""A process that imports torch once, and forks workers. So a second worker costs only the kernel's import.

`multiprocessing` has a fork server too, but only one for each process, whose environment is fixed at its
first start, and whose children import the user's main script again.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import msgspec

from fmha_harness.kernels.environment import environment
from fmha_harness.kernels.processes.process import Child, Completed
from fmha_harness.kernels.processes.reaper import Reaper


class ProcessLost(Exception):
    def __init__(self, completed: Completed) -> None:
        self.completed = completed


class ForkRequest(msgspec.Struct, frozen=True):
    """The fork server answers each with a number: a new worker's pid, or an old one's exit code."""

    mark: int = 0
    poll: int | None = None


class Channel:
    """Lines to and from a child, on a socket of their own, so that the kernel can print what it likes."""

    def __init__(self, ours: socket.socket, child: Child) -> None:
        self.child, self._socket, self._received = child, ours, b""
        self.lost: Completed | None = None

    def exchange(self, line: bytes | None, deadline: float, descriptors: Sequence[int] = ()) -> bytes:
        """Raises ProcessLost, with the process ended, if no line comes in time."""
        if self.lost:
            raise ProcessLost(self.lost)
        try:
            if line is not None:
                self._socket.settimeout(60)
                sent = socket.send_fds(self._socket, [line], descriptors) if descriptors else 0
                self._socket.sendall(line[sent:] + b"\n")
            self._socket.setblocking(False)
            while b"\n" not in self._received:
                if not self.child.wait(deadline - time.monotonic(), self._socket.fileno()):
                    raise ProcessLost(self.end(timed_out=True))
                if not (data := self._socket.recv(1 << 16)):
                    raise ConnectionError
                self._received += data
        except OSError:
            self.child.wait(1)  # a dying process closes its socket before it has an exit code
            raise ProcessLost(self.end()) from None
        answer, _, self._received = self._received.partition(b"\n")
        return answer

    def end(self, *, timed_out: bool = False, grace: float = 0) -> Completed:
        """The child has `grace` seconds to end by itself."""
        if self.lost is None:
            self._socket.close()
            try:
                self.child.wait(grace)
            finally:
                self.lost = self.child.end(timed_out=timed_out)
        return self.lost


class ForkServer:
    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        reaper: Reaper,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """It calls `before_forks(*arguments)` of that module, and each child `serve(socket, *arguments)`."""
        self._reaper, self.environment = reaper, environment()
        ours, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-u", "-m", f"{__name__}_process", str(theirs.fileno()), module]
            env = {**os.environ, **(variables or {})}
            child = Child([*argv, *arguments], env, reaper, pass_fds=[theirs.fileno()])
        self._channel = Channel(ours, child)

    @property
    def is_alive(self) -> bool:
        return self._channel.lost is None

    def fork(self, deadline: float) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                child = Child(lambda mark: _Forked(self, mark, theirs, deadline), None, self._reaper)
            except BaseException:
                ours.close()
                raise
        return Channel(ours, child)

    def ask(self, request: ForkRequest, deadline: float, descriptors: Sequence[int] = ()) -> int | None:
        try:
            line = self._channel.exchange(msgspec.json.encode(request), deadline, descriptors)
        except BaseException:  # on Ctrl-C, an answer that came late would be taken for the next request's
            self.close()
            raise
        answer: int | None = msgspec.json.decode(line)
        return answer

    def close(self) -> None:
        self._channel.end()


class _Forked:
    """A worker. Only its parent, the fork server, can learn its exit code."""

    def __init__(self, fork_server: ForkServer, mark: int, channel: socket.socket, deadline: float) -> None:
        self._fork_server = fork_server
        self._code: int | None = None
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self.stdout: IO[bytes] | None = os.fdopen(out, "rb", 0)
        self.stderr: IO[bytes] | None = os.fdopen(err, "rb", 0)
        try:
            pid = fork_server.ask(ForkRequest(mark), deadline, [channel.fileno(), their_out, their_err])
        finally:
            os.close(their_out)
            os.close(their_err)
        assert pid
        self.pid = pid

    def poll(self) -> int | None:
        if self._code is None:
            self._code = -signal.SIGKILL
            with suppress(ProcessLost):
                self._code = self._fork_server.ask(ForkRequest(poll=self.pid), time.monotonic() + 60)
        return self._code

    def wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.002)
