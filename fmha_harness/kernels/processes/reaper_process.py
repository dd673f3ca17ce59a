"""The program that `Reaper` starts. It imports only the standard library, so that it starts quickly.

It reads lines: "+pgid" and "-pgid" when a process group starts and ends, and "!mark" to kill the processes
with that mark. The pipe closes when the harness ends, however that happens. Then it kills all that is left.
"""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

MARK = 10
"""Linux's RLIMIT_LOCKS, which it no longer enforces. Each launch gets a number of its own there, since a
limit stays with every descendant, even one that calls setsid, loses its parent or clears its environment."""
LAUNCH_BITS = 24
"""A mark's low bits number the launch, and the others name the run."""


def kill_marked(is_ours: Callable[[int], bool], dead: set[int]) -> None:
    if sys.platform != "linux":
        return
    for _ in range(10):  # a process may fork while we go through the list
        before = len(dead)
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                if is_ours(resource.prlimit(pid, MARK)[0]):
                    os.kill(pid, signal.SIGKILL)
                    dead.add(pid)
        if len(dead) == before:
            return


def main(run: int) -> None:
    groups: set[int] = set()
    dead: set[int] = set()
    rest = b""
    while data := os.read(0, 1 << 16):
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line[:1] == b"!":
                kill_marked(int(line[1:]).__eq__, dead)
            else:
                (groups.add if line[:1] == b"+" else groups.discard)(int(line[1:]))
        time.sleep(0.02)  # waking for each line would cost every launch two context switches
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    kill_marked(lambda mark: mark >> LAUNCH_BITS == run, dead)


if __name__ == "__main__":
    main(int(sys.argv[1]))
