"""What becomes of each call that one of shadow's hooks sees."""

from __future__ import annotations

import random
import shlex
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fmha_harness.api.shadowing.arguments import changed_inputs, copy_arguments, unfilled_buffers
from fmha_harness.errors import HarnessError
from fmha_harness.tensors import saved
from fmha_harness.tensors.call import ArgumentError, MalformedResult, NotUnderstood, UserCall
from fmha_harness.tensors.check import Checked, check

Read = Callable[[dict[str, Any], Any], list[UserCall]]
"""From a call's arguments by name, and its result: the ways in which it may be meant, the likeliest first.
Raises ArgumentError if the contract can't express the call."""


class Options(NamedTuple):
    allows: tuple[str, ...]
    empty_rows: str
    sample: float
    save: Path | None
    ignore: frozenset[str]
    declared: dict[str, Any]
    """Fields of `Claims`."""


class WatchedCall(NamedTuple):
    """One that is about to be made."""

    function: str
    run: Callable[[], Any]
    arguments: dict[str, Any]
    read: Read
    unknown: Collection[str] = ()
    """The arguments that it was given, and that the contract lacks."""
    outputs: Mapping[str, int | None] = {}
    """The arguments that it is meant to write, each with the most elements that may change. None for all."""
    named: object = None
    """Stands for the function, if the user has named it."""
    note: str = ""
    """Added to a failure."""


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


class _Made(NamedTuple):
    call: WatchedCall
    before: dict[str, Any]
    result: Any
    changes: list[str]
    inner: list[_Made]

    def named(self) -> Iterator[object]:
        yield self.call.named
        for made in self.inner:
            yield from made.named()


_PASSED_OVER: list[_Made] = []
"""In place of the list of inner calls, within a call that sampling has passed over."""


class Watcher:
    def __init__(self, options: Options) -> None:
        self.seen, self.is_open = Seen(), True
        self.failures: list[AssertionError] = []
        self.not_understood: list[str] = []
        self.called: set[object] = set()
        self.verified: set[object] = set()
        """Of the named functions."""
        self._options, self._numbers = options, count(1)
        self._random = random.Random(0)  # every nth call would keep to the same layers
        self._thread = threading.local()

    def observe(self, call: WatchedCall) -> Any:
        """Calls that it makes in turn are checked only if it can't be."""
        __tracebackhide__ = True
        if not self.is_open:
            return call.run()
        self.called.add(call.named)
        around: list[_Made] | None = getattr(self._thread, "inner", None)
        is_due = not self.seen or (call.named is not None and call.named not in self.verified)
        if around is not None and around is not _PASSED_OVER:
            made = self._make(call)
            around.append(made._replace(result=_copied(made.result)))  # the caller may go on to change it
            return made.result
        if around is _PASSED_OVER and not is_due:
            return call.run()
        number = next(self._numbers)
        if not is_due and self._random.random() >= self._options.sample:
            return self._run(call, _PASSED_OVER)
        try:
            made = self._make(call)
        except Exception as error:  # the caller may catch it and fall back, as frameworks do
            self.seen.unchecked.append(
                UncheckedCall(number, call.function, f"it raised {type(error).__name__}")
            )
            raise
        if reason := self._check(made, number):
            self.seen.unchecked.append(UncheckedCall(number, call.function, reason))
        return made.result

    def _run(self, call: WatchedCall, inner: list[_Made]) -> Any:
        __tracebackhide__ = True
        around, self._thread.inner = getattr(self._thread, "inner", None), inner
        try:
            return call.run()
        finally:
            self._thread.inner = around

    def _make(self, call: WatchedCall) -> _Made:
        __tracebackhide__ = True
        before = call.arguments if _is_capturing() else copy_arguments(call.arguments, call.outputs)
        inner: list[_Made] = []
        result = self._run(call, inner)
        changes = list(changed_inputs(call.arguments, before, call.outputs))
        if not _is_capturing():
            changes += unfilled_buffers(call.arguments, call.outputs, result)
        return _Made(call, before, result, changes, inner)

    def _check(self, made: _Made, number: int) -> str | None:
        """Why it can't be checked, if it can't. Then its inner calls are."""
        __tracebackhide__ = True
        if unknown := [name for name in made.call.unknown if name not in self._options.ignore]:
            self.not_understood.append(
                f"{made.call.function} was given {', '.join(unknown)}, which the contract lacks"
            )
        if reason := self._check_itself(made, number):
            for inner in made.inner:
                self._check(inner, number)
        else:
            self.verified.update(made.named())
        return reason

    def _check_itself(self, made: _Made, number: int) -> str | None:
        __tracebackhide__ = True
        title = f"call {number}, of {made.call.function}"
        if _is_capturing():
            return "a CUDA graph was being captured"
        if made.changes:
            self._fail(f"{title}: {made.changes[0]}")
        try:
            call, checked = self._compare(made)
        except MalformedResult as error:
            self._fail(f"{title}: {error}")
        except ArgumentError as error:
            if isinstance(error, NotUnderstood):
                self.not_understood.append(f"in {made.call.function}, {error}")
            return str(error)
        if checked.unverified and not checked.failure:
            return checked.unverified
        shapes, allows = (tuple(call.q.shape), tuple(call.k.shape)), (*call.claims.allows, *call.allows)
        self.seen.append(
            CheckedCall(number, made.call.function, *shapes, call.q.dtype, allows, checked.margin)
        )
        if checked.failure:
            tensors = f"{call.q.dtype} q {list(call.q.shape)} and k {list(call.k.shape)}"
            self._fail(f"{title}, on {tensors}: {checked.failure}", made.call.note, self._save(call))
        return None

    def _compare(self, made: _Made) -> tuple[UserCall, Checked]:
        ignored = self._options.ignore.intersection(made.call.unknown)
        given = {name: value for name, value in made.before.items() if name not in ignored}
        with torch.no_grad():
            calls = [self._with_options(call) for call in made.call.read(given, made.result)]
        first = calls[0], check(calls[0])
        others = ((call, check(call)) for call in calls[1:] if first[1].failure)
        return next((pair for pair in others if not pair[1].failure), first)

    def _fail(self, *lines: str) -> NoReturn:
        __tracebackhide__ = True
        self.failures.append(failure := AssertionError("\n".join(filter(None, lines))))
        raise failure from None

    def _with_options(self, call: UserCall) -> UserCall:
        allows = tuple(dict.fromkeys((*call.allows, *self._options.allows)))
        empty_rows = self._options.empty_rows if call.empty_rows == "zeros" else call.empty_rows
        claims = replace(call.claims, **self._options.declared)
        return replace(call, allows=allows, empty_rows=empty_rows, claims=claims)

    def _save(self, call: UserCall) -> str:
        if not (path := self._options.save):
            return ""
        if self.failures:
            return "not saved: the file holds the first failure"
        try:
            saved.write(call, path)
        except (HarnessError, OSError) as error:  # the failure matters more
            return f"not saved: {error}"
        return f"saved: fmha-harness run KERNEL {shlex.quote(str(path))}"


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _copied(result: Any) -> Any:
    parts = dict(enumerate(result if isinstance(result, tuple | list) else [result]))
    copies = parts if _is_capturing() else copy_arguments({str(at): part for at, part in parts.items()}, {})
    return tuple(copies.values()) if isinstance(result, tuple | list) else next(iter(copies.values()))


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments. Those past the `names` are named by their places."""
    places = (f"argument {place}" for place in count(len(names) + 1))
    return dict(zip(chain(names, places), args, strict=False)) | dict(kwargs)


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
