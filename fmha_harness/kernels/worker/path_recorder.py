"""Records the dispatch path that a kernel takes in one case."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fmha_harness.kernels.worker.watch import watching

_MOST_WATCHED = 4


class PathRecorder:
    """Watches the first call of each shape. A ragged batch may come as one call for each sequence."""

    def __init__(self, function: Callable[..., Any], *, watch: bool) -> None:
        self.marks: set[str] = set()
        self._function = function
        self._shapes: set[object] = set()
        self._most = _MOST_WATCHED if watch else 0
        self._pid = os.getpid()

    @property
    def path(self) -> str | None:
        marks = ascii(sorted(self.marks)).encode()
        return hashlib.sha256(marks).hexdigest()[:8] if self.marks else None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, /, **features: Any) -> Any:
        watch = len(self._shapes) < self._most and (q.shape, k.shape) not in self._shapes
        if watch:
            self._shapes.add((q.shape, k.shape))
        with torch._C.DisableTorchFunction():  # under the simulator it would seem to be on a GPU
            device = q.device
        try:
            with (
                getattr(self._function, "watching", watching)(self.marks, device) if watch else nullcontext()
            ):
                return self._function(q, k, v, **features)
        finally:
            if os.getpid() != self._pid:  # the kernel forked, and both halves came back
                os._exit(0)
