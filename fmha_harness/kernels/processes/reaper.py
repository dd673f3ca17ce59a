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

_MARK = 10
"""Linux's RLIMIT_LOCKS, which it no longer enforces. Each launch gets a number of its own there, since a
limit stays with every descendant, even one that calls setsid, loses its parent or clears its environment."""
_LAUNCH_BITS = 24

# Reads "+pgid", "-pgid" and "!mark" lines. The pipe ends when its one writer does, however that happens.
_WATCH = f"""
import os, resource, sys, time
from contextlib import suppress

def sweep(is_ours):
    for _ in range(10 if sys.platform == "linux" else 0):  # one may fork as we go
        killed = 0
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if is_ours(resource.prlimit(pid, {_MARK})[0]):
                    os.kill(pid, 9)
                    killed += pid not in dead
                    dead.add(pid)
        if not killed:
            break

live, dead, rest = set(), set(), b""
while data := os.read(0, 1 << 16):
    *lines, rest = (rest + data).split(b"\\n")
    for line in lines:
        if line[:1] == b"!":
            sweep(int(line[1:]).__eq__)
        else:
            (live.add if line[:1] == b"+" else live.discard)(int(line[1:]))
    time.sleep(0.02)  # waking for each line would cost every launch two context switches
for group in live:
    with suppress(OSError):
        os.killpg(group, 9)
sweep(lambda mark: mark >> {_LAUNCH_BITS} == int(sys.argv[1]))
"""
_SPAWNING = threading.RLock()


def set_mark(mark: int) -> None:
    """On this process, and on those that it starts from now on."""
    with suppress(ValueError, OSError):  # another system, or a lower hard limit
        resource.setrlimit(_MARK, (mark, resource.getrlimit(_MARK)[1]))


@contextmanager
def marking(mark: int) -> Iterator[None]:
    """Marks the processes that are started within."""
    with _SPAWNING:
        own = resource.getrlimit(_MARK)[0] if sys.platform == "linux" else 0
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
                    [sys.executable, "-I", "-S", "-c", _WATCH, str(self._run)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,
                )
        return self._run << _LAUNCH_BITS | next(self._launches) % (1 << _LAUNCH_BITS)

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
