"""Fixed pieces of work, timed between a CPU kernel's rounds. They show a change in the machine itself."""

import time
import zlib

import numpy as np

_DATA = bytes(range(256)) * 1024
_LONGEST = 0.02
_MATRIX = np.ones((64, 64), np.float32)  # too small for BLAS to start threads
_PRODUCTS = 60


def yardstick_us(seconds: float) -> float:
    """The time of one unit, over as long as a round of the kernel, so that both are disturbed alike."""
    units, started, used = 0, time.perf_counter(), time.thread_time()
    while not units or time.thread_time() - used < min(seconds, _LONGEST):
        zlib.adler32(_DATA)
        units += 1
    return (time.perf_counter() - started) * 1e6 / units


def matmul_us() -> float:
    """A neighbour on the same core slows this as much as it slows attention, and the yardstick far less."""
    np.matmul(_MATRIX, _MATRIX)
    started = time.perf_counter()
    for _ in range(_PRODUCTS):
        np.matmul(_MATRIX, _MATRIX)
    return (time.perf_counter() - started) * 1e6 / _PRODUCTS
