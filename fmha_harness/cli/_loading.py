"""Loads a kernel in the command's own process, with its conventions read first if they must be."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fmha_harness.conventions.reading import request_for, save_wrapper
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.wrappers import UnreadKernel
from fmha_harness.running.fingerprint import harness_digest
from fmha_harness.running.settings import DEFAULT_TIMEOUT

Loaded = TypeVar("Loaded")


def with_conventions(kernel: str, options: RunOptions, load: Callable[[], Loaded]) -> Loaded:
    try:
        return load()
    except UnreadKernel as error:
        save_wrapper(request_for(kernel, Path.cwd(), options, DEFAULT_TIMEOUT), harness_digest(), str(error))
    return load()
