"""Kills the process groups that we started if we die first, even by SIGKILL."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress

# Reads "+pgid" and "-pgid" lines. The pipe ends when its one writer does, however that happens.
_WATCH = """
import os, time
live, rest = set(), b""
while data := os.read(0, 1 << 16):
    *lines, rest = (rest + data).split(b"\\n")
    for line in lines:
        (live.add if line[:1] == b"+" else live.discard)(int(line[1:]))
    time.sleep(0.02)  # waking for each line would cost every launch two context switches
for group in live:
    try:
        os.killpg(group, 9)
    except OSError:
        pass
"""


class Reaper:
    def __init__(self) -> None:
        self._watcher: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._watcher is None:
            self._watcher = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WATCH],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )

    def watch(self, group: int) -> None:
        self._tell(b"+%d\n" % group)

    def kill(self, group: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        self._tell(b"-%d\n" % group)

    def close(self) -> None:
        if self._watcher is not None:
            self._watcher.communicate()
            self._watcher = None

    def _tell(self, line: bytes) -> None:
        if self._watcher and self._watcher.stdin:
            with suppress(BrokenPipeError):
                self._watcher.stdin.write(line)
