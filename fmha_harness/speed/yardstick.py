"""A fixed piece of work, timed between a CPU kernel's rounds. It shows a change in the machine itself."""

import time
import zlib

_DATA = bytes(range(256)) * 1024
_LONGEST = 0.02


def yardstick_us(seconds: float) -> float:
    """The time of one unit, over as long as a round of the kernel, so that both are disturbed alike."""
    units, started, used = 0, time.perf_counter(), time.thread_time()
    while not units or time.thread_time() - used < min(seconds, _LONGEST):
        zlib.adler32(_DATA)
        units += 1
    return (time.perf_counter() - started) * 1e6 / units
