"""Child processes: no shell, a group of their own, a deadline, and bounded capture."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import IO, Any, Protocol, cast

from fmha_harness.kernels.processes.capture import Capture
from fmha_harness.kernels.processes.reaper import Reaper, marking

_POLL_SECONDS = 0.05
"""How soon we notice an exit where the system has no pidfd and a grandchild keeps the pipes open."""
_OWN_GROUP: dict[str, Any] = (
    {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
)
"""A new session also makes a group, but Linux then sets up a scheduling group for it, which is slow."""
_GRACE_SECONDS = 10
"""A process stuck in a driver may ignore even SIGKILL. The run goes on without it."""


@dataclass(frozen=True)
class Completed:
    returncode: int | None
    """Negative for a signal; None when the time ran out."""
    stdout: str
    stderr: str


class Process(Protocol):
    """What we use of `subprocess.Popen`. It leads a process group."""

    pid: int
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> object: ...


def spawn(
    argv: Sequence[str], env: Mapping[str, str] | None, mark: int, pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    with marking(mark):
        return subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            pass_fds=pass_fds,
            **_OWN_GROUP,
        )


def fork(work: Callable[[], None]) -> BaseProcess:
    """Runs `work` in a copy of this process, which stays in our group and has our mark."""

    def work_and_exit() -> None:
        work()
        atexit._run_exitfuncs()  # libraries remove their temporary files there
        os._exit(0)  # without waiting for a thread or a process that a kernel has left running

    process = multiprocessing.get_context("fork").Process(target=work_and_exit)
    process.start()
    return process


class Child:
    def __init__(
        self,
        argv: Sequence[str] | Callable[[int], Process],
        env: Mapping[str, str] | None,
        reaper: Reaper,
        *,
        keywords: Sequence[bytes] = (),
        pass_fds: Sequence[int] = (),
    ) -> None:
        """`argv` is a command, or a function that starts a process with the reaper's mark."""
        self._reaper, self._mark = reaper, reaper.new_mark()
        self._keywords = keywords
        self._process = argv(self._mark) if callable(argv) else spawn(argv, env, self._mark, pass_fds)
        self.tap: Callable[[bytes], None] | None = None
        """Sees all of the standard output, of which only a part is kept."""
        reaper.watch(self._process.pid)
        self._pipes = [cast(IO[bytes], self._process.stdout), cast(IO[bytes], self._process.stderr)]
        self._captures = {pipe.fileno(): Capture(keywords) for pipe in self._pipes}
        self._open = set(self._captures)
        self._exit_fd: int | None = None
        with suppress(AttributeError, OSError):
            self._exit_fd = os.pidfd_open(self._process.pid)

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait(self, seconds: float, until_readable: int | None = None) -> bool:
        """Captures output until the process ends, or a descriptor can be read. False if time runs out."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            wanted = [fd for fd in (until_readable, self._exit_fd) if fd is not None]
            pause = _POLL_SECONDS if self._open or wanted else 0.0005
            ready = self._pump(min(left, pause), wanted)
            if ready.intersection(wanted) or (self._exit_fd is None and self._process.poll() is not None):
                return True
        return False

    def take_output(self) -> tuple[str, str]:
        """What was printed since the last call."""
        for _ in range(64):  # what is in the pipes now, not all that a survivor may go on writing
            if not self._open or not self._pump(0, []):
                break
        stdout, stderr = (capture.text() for capture in self._captures.values())
        self._captures = {fd: Capture(self._keywords) for fd in self._captures}
        return stdout, stderr

    def end(self, *, timed_out: bool = False) -> Completed:
        """Kills whatever is left of the launch."""
        self._reaper.kill(self._process.pid)
        if self._process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE_SECONDS)
        stdout, stderr = self.take_output()
        if timed_out or self._open:  # a search of all processes is too slow for every launch
            self._reaper.sweep(self._mark)
        for pipe in self._pipes:
            pipe.close()
        if self._exit_fd is not None:
            os.close(self._exit_fd)
        return Completed(None if timed_out else self._process.poll(), stdout, stderr)

    def _pump(self, seconds: float, others: Sequence[int]) -> set[int]:
        poller = select.poll()
        for fd in (*self._open, *others):
            poller.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(seconds * 1000)}
        for fd in ready & self._open:
            if data := os.read(fd, 1 << 16):
                self._captures[fd].feed(data)
                if self.tap and fd == self._pipes[0].fileno():
                    self.tap(data)
            else:
                self._open.remove(fd)
        return ready


def run_to_end(start: Callable[[], Child], timeout: float) -> Completed:
    child = start()
    ended = False
    try:
        ended = child.wait(timeout)
    finally:  # also on Ctrl-C, which the child's own group never receives
        completed = child.end(timed_out=not ended)
    return completed
