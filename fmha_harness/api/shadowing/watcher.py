"""What becomes of each call that one of shadow's hooks sees."""

from __future__ import annotations

import random
import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmha_harness.api.assertion import VACUOUS
from fmha_harness.errors import HarnessError
from fmha_harness.oracle.tensors import saved
from fmha_harness.oracle.tensors.call import ArgumentError, UserCall
from fmha_harness.oracle.tensors.check import check

Read = Callable[[Any], UserCall]
"""From what a call returned. Raises ArgumentError if the contract can't express the call."""


class Options(NamedTuple):
    allows: tuple[str, ...]
    empty_rows: str
    sample: float
    save: Path | None


class CheckedCall(NamedTuple):
    number: int
    """Among all the calls of the block, from 1."""
    function: str
    q_shape: tuple[int, ...]
    k_shape: tuple[int, ...]
    dtype: torch.dtype
    allows: tuple[str, ...]
    margin: float


class UncheckedCall(NamedTuple):
    number: int
    function: str
    reason: str


class Seen(list[CheckedCall]):
    """The calls that were checked."""

    def __init__(self) -> None:
        self.unchecked: list[UncheckedCall] = []
        """Those that could not be. Calls that sampling passed over are in neither list."""


class _Returned(NamedTuple):
    function: str
    read: Read
    result: Any
    note: str


class Watcher:
    def __init__(self, options: Options) -> None:
        self.seen, self.is_open = Seen(), True
        self._options, self._calls = options, 0
        self._random = random.Random(0)  # every nth call would keep to the same layers
        self._thread = threading.local()

    def observe(self, function: str, run: Callable[[], Any], read: Read, note: str = "") -> Any:
        """Calls that it makes in turn are checked only if it can't be. `note` is added to a failure."""
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or not self.is_open:
            return run()
        around: list[_Returned] | None = getattr(self._thread, "inner", None)
        inner: list[_Returned] = []
        self._thread.inner = inner
        try:
            result = run()
        finally:
            self._thread.inner = around
        if around is not None:  # the caller may go on to change the result in place
            kept = result.detach().clone() if isinstance(result, Tensor) else result
            around += inner or [_Returned(function, read, kept, note)]
            return result
        self._calls += 1
        is_chosen = not self.seen or self._random.random() < self._options.sample
        if is_chosen and (reason := self._check(_Returned(function, read, result, note))):
            self.seen.unchecked.append(UncheckedCall(self._calls, function, reason))
            for returned in inner:
                self._check(returned)
        return result

    def _check(self, returned: _Returned) -> str | None:
        """Why it can't be checked, if it can't."""
        __tracebackhide__ = True
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph was being captured"
        try:
            with torch.no_grad():
                call = self._with_options(returned.read(returned.result))
            checked = check(call)
        except ArgumentError as error:
            return str(error)
        if checked.is_vacuous and not checked.failure:
            return VACUOUS
        shapes = tuple(call.q.shape), tuple(call.k.shape)
        allows = (*call.claims.allows, *call.allows)
        self.seen.append(
            CheckedCall(self._calls, returned.function, *shapes, call.q.dtype, allows, checked.margin)
        )
        if not checked.failure:
            return None
        tensors = f"{call.q.dtype} q {list(call.q.shape)} and k {list(call.k.shape)}"
        title = f"call {self._calls}, of {returned.function}, on {tensors}"
        lines = [f"{title}: {checked.failure}", returned.note, self._save(call)]
        raise AssertionError("\n".join(filter(None, lines)))

    def _with_options(self, call: UserCall) -> UserCall:
        allows = tuple(dict.fromkeys((*call.allows, *self._options.allows)))
        empty_rows = self._options.empty_rows if call.empty_rows == "zeros" else call.empty_rows
        return replace(call, allows=allows, empty_rows=empty_rows)

    def _save(self, call: UserCall) -> str:
        if not (path := self._options.save):
            return ""
        try:
            saved.write(call, path)
        except (HarnessError, OSError) as error:  # the failure matters more
            return f"not saved: {error}"
        return f"saved: fmha-harness run KERNEL {shlex.quote(str(path))}"


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:  # or the block has put something of its own there
            setattr(owner, name, before)


def autocast_like(out: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Hooks see the arguments before autocast has narrowed them."""
    is_narrowed = out.element_size() == 2 and torch.is_autocast_enabled(out.device.type)
    return [t.to(out.dtype) if is_narrowed and t.element_size() > 1 else t for t in tensors]
