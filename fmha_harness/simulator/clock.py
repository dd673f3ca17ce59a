"""Tells whoever times a kernel when Triton compiles for the simulated model, which may take minutes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

LISTENERS: list[Callable[[bool], None]] = []
"""Each is called with True before a compilation, and with False after it."""


@contextmanager
def compiling() -> Iterator[None]:
    for listener in LISTENERS:
        listener(True)
    try:
        yield
    finally:
        for listener in LISTENERS:
            listener(False)
