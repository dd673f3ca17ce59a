"""Keeps a kernel that shares the oracle's process from changing its own verdict.

A change to the harness's code is undone, and fails the kernel. Libraries patch torch and leave its modes on
for good reasons. That is no fault, but it holds only while the kernel runs. This is no security sandbox.
"""

from __future__ import annotations

import builtins
import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import torch

from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.probes import all_probes

_PACKAGE = __name__.partition(".")[0]
_LAYERS = ("attention", "calling", "diagnosis", "kernels", "oracle", "results", "tensors")
_GUARDED = tuple(f"{_PACKAGE}.{layer}" for layer in _LAYERS)
_MISSING: Any = object()
_torch: Any = torch._C

Change = tuple[Any, str, Any]
"""A module or a class, a name in it, and a value."""


class _Namespace:
    def __init__(self, owner: ModuleType | type) -> None:
        self._owner, self._names = owner, vars(owner)
        self._remember()

    def _remember(self) -> None:
        self._known, self._values = dict(self._names), tuple(self._names.values())

    def undo_changes(self) -> list[Change]:
        """Returns them. A new name counts only if it hides another, as an import of a submodule does not."""
        if tuple(self._names.values()) == self._values:  # which is quick, since it tries identity first
            return []
        changes = []
        for name in self._known.keys() | self._names.keys():
            before, now = self._known.get(name, _MISSING), self._names.get(name, _MISSING)
            if now is not before and (before is not _MISSING or self._hides_another(name)):
                changes.append((self._owner, name, now))
                _assign(self._owner, name, before)
        self._remember()
        return changes

    def _hides_another(self, name: str) -> bool:
        if isinstance(self._names[name], ModuleType):
            return False
        outer = self._owner.__mro__[1:] if isinstance(self._owner, type) else (builtins,)
        is_pythons_note = name.startswith("__") and not callable(self._names[name])
        return not is_pythons_note and any(name in vars(scope) for scope in outer)


class TamperGuard:
    """Made before the kernel is imported."""

    def __init__(self) -> None:
        all_probes()
        modules = [module for name, module in sys.modules.items() if name.startswith(_GUARDED)]
        classes = {
            value: None
            for module in modules
            for value in vars(module).values()
            if isinstance(value, type) and value.__module__ == module.__name__
        }
        owners: list[ModuleType | type] = [*modules, *classes]
        self._ours = list(map(_Namespace, owners))
        self._functions = [f for owner in owners for f in vars(owner).values() if isinstance(f, FunctionType)]
        self._codes = [function.__code__ for function in self._functions]
        self._code_was_set = False
        sys.addaudithook(self._notice_new_code)
        self._libraries = [_Namespace(owner) for owner in (torch, torch.Tensor, torch.linalg, math, builtins)]
        self._patches: list[Change] = []
        self._modes: list[Any] = []

    def around_kernel(self) -> AbstractContextManager[None]:
        """A context in which the kernel's code runs. It raises `Fault` at its end if that patched ours."""
        # Bound now, since the kernel may replace any name that would be looked up later.
        ours, libraries = (
            [space.undo_changes for space in spaces] for spaces in (self._ours, self._libraries)
        )
        undo_code_changes, fault = self._undo_code_changes, Fault

        @contextmanager
        def guarded() -> Iterator[None]:
            for patch in self._patches:
                _assign(*patch)
            depth = _torch._len_torch_function_stack()
            for mode in reversed(self._modes):
                _torch._push_on_torch_function_stack(mode)
            try:
                yield
            finally:
                left_on = range(_torch._len_torch_function_stack() - depth)
                self._modes = [_torch._pop_torch_function_stack() for _ in left_on]
                self._patches = [change for undo in libraries for change in undo()]
                changed = [f"{owner.__name__}.{name}" for undo in ours for owner, name, _ in undo()]
                if changed := changed + undo_code_changes():
                    raise fault(
                        "tampering", f"the kernel replaced {changed[0]}, which is part of the harness"
                    )

        return guarded()

    def _notice_new_code(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Reading each function's code after every call would take a quarter of a check's time."""
        if event == "object.__setattr__" and arguments[1] == "__code__":
            self._code_was_set = True

    def _undo_code_changes(self) -> list[str]:
        if not self._code_was_set:
            return []
        changed = [
            (f, code) for f, code in zip(self._functions, self._codes, strict=True) if f.__code__ != code
        ]
        for function, code in changed:
            function.__code__ = code
        self._code_was_set = False
        return [f"the code of {function.__module__}.{function.__qualname__}" for function, _ in changed]


def _assign(owner: Any, name: str, value: Any) -> None:
    if value is not _MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)
