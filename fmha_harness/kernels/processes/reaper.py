"""Kills what our launches leave behind, also if we die first, even by SIGKILL."""

from __future__ import annotations

import os
import resource
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from fmha_harness.kernels.processes import reaper_process
from fmha_harness.kernels.processes.reaper_process import LAUNCH_BITS, MARK

_SPAWNING = threading.RLock()


def set_mark(mark: int) -> None:
    """On this process, and on those that it starts from now on."""
    with suppress(ValueError, OSError):  # another system, or a lower hard limit
        resource.setrlimit(MARK, (mark, resource.getrlimit(MARK)[1]))


@contextmanager
def marking(mark: int) -> Iterator[None]:
    """Marks the processes that are started within."""
    with _SPAWNING:
        own = resource.getrlimit(MARK)[0] if sys.platform == "linux" else 0
        set_mark(mark)
        try:
            yield
        finally:
            set_mark(own)


class Reaper:
    def __init__(self) -> None:
        self._watcher: subprocess.Popen[bytes] | None = None
        self._run = secrets.randbits(36) | 1 << 36
        self._launches = count()

    def new_mark(self) -> int:
        """For a launch that is about to start."""
        with _SPAWNING:
            if self._watcher is None:
                self._watcher = subprocess.Popen(
                    [sys.executable, "-I", "-S", reaper_process.__file__, str(self._run)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
        return self._run << LAUNCH_BITS | next(self._launches) % (1 << LAUNCH_BITS)

    def watch(self, group: int) -> None:
        self._tell(b"+%d\n" % group)

    def kill(self, group: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        self._tell(b"-%d\n" % group)

    def sweep(self, mark: int) -> None:
        """Kills what left a launch's group now, and not only when the run ends."""
        self._tell(b"!%d\n" % mark)

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.communicate()
            self._watcher = None

    def _tell(self, line: bytes) -> None:
        if self._watcher and self._watcher.stdin:
            with suppress(BrokenPipeError):
                self._watcher.stdin.write(line)
