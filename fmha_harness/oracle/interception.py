"""Steps between the oracle and the kernel, where the arguments are exactly those that the kernel gets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fmha_harness.oracle.subject import Subject


@contextmanager
def intercepted(subject: Subject, stand_in: Callable[..., Any]) -> Iterator[None]:
    original, subject.function = subject.function, stand_in
    try:
        yield
    finally:
        subject.function = original
