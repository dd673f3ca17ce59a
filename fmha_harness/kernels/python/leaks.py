"""Tells when a worker should be replaced, because its kernel keeps something from each case.

A JIT keeps the code for each shape. Over a tier's thousand shapes, that would crash some innocent case.
"""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from fmha_harness.devices.device import HOST_MEMORY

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
