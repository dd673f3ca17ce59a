"""Our side of one worker: numbered requests, and the replies to them."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil

from fmha_harness.devices.device import HOST_MEMORY
from fmha_harness.errors import SetupError
from fmha_harness.kernels.binaries.fmha_dialect import describe_exit
from fmha_harness.kernels.processes.fork_server import ForkServer, ProcessLost
from fmha_harness.kernels.python.protocol import (
    Body,
    Compiling,
    Description,
    Loading,
    Reply,
    Request,
    Unusable,
)
from fmha_harness.kernels.python.wrappers import UnreadKernel

Wanted = TypeVar("Wanted")

_LEAST_START_SECONDS = 120.0
"""For importing torch and starting the device, which may outlast a short timeout."""
_EXIT_SECONDS = 3.0
_MOST_COMPILE_SECONDS = 600.0


class Session:
    def __init__(self, name: str, fork_server: ForkServer, timeout: float) -> None:
        """Starts a worker. The `timeout` holds for the kernel's own import, and not for torch's."""
        self.loaded: set[Path] = set()
        """The files that the kernel has imported or read."""
        self.history: list[list[str]] = []
        """The cases that it has run, each as its flags."""
        self._number = 0
        seconds = ours = max(timeout, _LEAST_START_SECONDS)
        try:
            self._channel = fork_server.fork(time.monotonic() + seconds)
            while isinstance(body := self._exchange(None, time.monotonic() + seconds), Loading):
                seconds = ours if body.imported else timeout
            assert isinstance(body, Description)
            self.description = body
        except ProcessLost as lost:
            code = lost.completed.returncode
            cause = (
                describe_exit(code) if code is not None else f"it is still being imported after {seconds:g} s"
            )
            cause += "; if it only needs longer, raise --timeout" if code is None else ""
            last = " ".join(lost.completed.stderr.splitlines()[:4])[:400]
            raise SetupError(f"the kernel {name} can't be loaded: {cause}. {last}".strip()) from None
        self.leaks = LeakMonitor(self._channel.child.pid)
        self.take_output()

    @property
    def is_alive(self) -> bool:
        return self._channel.lost is None

    def ask(self, wanted: type[Wanted], seconds: float, **request: Any) -> Wanted:
        """Raises ProcessLost if the worker dies or takes too long."""
        self._number += 1
        line = msgspec.json.encode(Request(self._number, **request))
        started = time.monotonic()
        body = self._exchange(line, started + seconds)
        while isinstance(body, Compiling):
            now = time.monotonic()
            seconds, started = seconds - (now - started if body.is_busy else 0), now
            body = self._exchange(None, now + (_MOST_COMPILE_SECONDS if body.is_busy else seconds))
        assert isinstance(body, wanted)
        return body

    def take_output(self) -> tuple[str, str]:
        return self._channel.child.take_output()

    def close(self) -> None:
        """The worker first gets to run its exit handlers, which remove its libraries' temporary files."""
        self._channel.end(grace=_EXIT_SECONDS)

    def _exchange(self, line: bytes | None, deadline: float) -> Body:
        try:
            reply = self._decode(self._channel.exchange(line, deadline))
            while reply.number != self._number:
                reply = self._decode(self._channel.exchange(None, deadline))
        except BaseException:  # on Ctrl-C, the worker is still busy
            self._channel.end()
            raise
        self.loaded.update(Path(os.fsdecode(file)) for file in reply.loaded)
        if isinstance(reply.body, Unusable):
            self.close()
            raise (UnreadKernel if reply.body.is_unread else SetupError)(reply.body.message)
        return reply.body

    def _decode(self, line: bytes) -> Reply:
        try:
            return msgspec.json.decode(line, type=Reply)
        except ValueError:  # the kernel wrote to a descriptor that is not its own
            raise ProcessLost(self._channel.end()) from None


_PAUSE_SECONDS = 0.5
"""Between looks, each of which takes a few milliseconds."""


class LeakMonitor:
    def __init__(self, pid: int) -> None:
        self._pid, self._looked = pid, time.monotonic()

    def exhausted_resource(self) -> str | None:
        """What the worker, or a process that it started, holds over half of."""
        if time.monotonic() < self._looked + _PAUSE_SECONDS:
            return None
        self._looked = time.monotonic()
        with suppress(OSError, psutil.Error):  # it has ended, or this is not Linux
            worker = psutil.Process(self._pid)
            family = [worker, *worker.children(recursive=True)]
            if max(process.memory_info().rss for process in family) > HOST_MEMORY / 2:
                return "the machine's memory"
            mappings = max(Path(f"/proc/{process.pid}/maps").read_bytes().count(b"\n") for process in family)
            if mappings > int(Path("/proc/sys/vm/max_map_count").read_text()) / 2:
                return "the memory mappings that a process may have"
        return None
