"""Sees the calls of a function that the user names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from fmha_harness.api.shadowing import huggingface, sdpa
from fmha_harness.api.shadowing.watcher import Watcher, autocast_like, replaced
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.signature import claimed_parameters
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.worker.loader import find_function
from fmha_harness.oracle.tensors.call import ArgumentError, UserCall, read_tensor, require, switched_on


class Named:
    def __init__(self, function: Callable[..., Any] | str) -> None:
        self._function = _found(function) if isinstance(function, str) else function
        require(callable(self._function), "what shadow is to watch", function, "a function, or its name")
        self.name: str = getattr(self._function, "__name__", type(self._function).__name__)
        self.calls = 0
        if self._function is sdpa.TORCHS_OWN:
            self.calls = 1  # it is watched in any case
            return
        try:
            self._is_of_transformers = _first_parameter(self._function) == "module"
            if not self._is_of_transformers:
                declaration = declaration_of(self._function)
                self._claims = declaration.claims
                self._claimed = claimed_parameters(self._function, declaration.unclaimed)
                self._signature = inspect.signature(self._function)
        except HarnessError as error:
            raise ArgumentError(f"shadow can't watch {self.name}: {error}") from None

    @contextmanager
    def watch(self, watcher: Watcher) -> Iterator[None]:
        function = self._function
        with ExitStack() as hooks:
            if isinstance(function, FunctionType):
                hooks.enter_context(_diverted(function, partial(self._observe, watcher)))
            elif inspect.ismethod(function) and isinstance(function.__func__, FunctionType):
                hooks.enter_context(_diverted(function.__func__, partial(self._observe_method, watcher)))
            elif function is not sdpa.TORCHS_OWN:  # it has no code to divert, so its names must do
                observed = update_wrapper(partial(self._observe, watcher, function), function)
                for module in list(sys.modules.values()):
                    for name in [
                        n for n, value in getattr(module, "__dict__", {}).items() if value is function
                    ]:
                        hooks.enter_context(replaced(module, name, observed))
            yield

    def _observe_method(
        self, watcher: Watcher, function: Any, owner: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        return self._observe(watcher, partial(function, owner), *args, **kwargs)

    def _observe(self, watcher: Watcher, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.calls += 1
        if self._is_of_transformers:
            return huggingface.observe(watcher, self.name, function, *args, **kwargs)
        unknown = [
            name
            for name in (*self._claims.unknown, *kwargs)
            if name not in self._signature.parameters or name in self._claims.unknown
        ]
        names = ", ".join(dict.fromkeys(unknown))
        note = names and f"note: the contract has no {names}, so the reference takes no account of that"
        read = partial(self._read, args, kwargs)
        return watcher.observe(self.name, partial(function, *args, **kwargs), read, note)

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> UserCall:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        features = switched_on({p.name: bound.arguments[p.name] for p in self._claimed.values()})
        out: Any
        out, *more = result if isinstance(result, tuple | list) else (result,)
        out = features.get("out", out) if out is None else out
        qkv: list[Tensor] = list(bound.arguments.values())[:3]
        for name, tensor in zip(("the output", *"qkv"), (out, *qkv), strict=True):
            read_tensor(name, tensor, None)
        q, k, v = autocast_like(out, *qkv)
        dense = next((layout for layout in self._claims.layouts if layout in ("bhsd", "bshd")), "bhsd")
        return UserCall(
            q=q,
            k=k,
            v=v,
            out=out,
            lse=more[0] if more and "return_lse" in features else None,
            layout="thd" if "cu_seqlens_q" in features else dense,
            features={name: value for name, value in features.items() if name not in ("out", "return_lse")},
            empty_rows=self._claims.declares("empty_rows") or "zeros",
            claims=self._claims.on_device(q.device.type),
        )


def _found(name: str) -> Callable[..., Any]:
    if ":" not in name or name.rpartition(":")[0].endswith(".py"):  # a file would be loaded a second time
        raise ArgumentError(f"shadow can't watch {name!r}; give the function itself, or 'module:function'")
    try:
        return find_function(name, Path.cwd())
    except ImportError as error:
        raise ArgumentError(f"shadow can't watch {name!r}: {error}") from None


def _first_parameter(function: Callable[..., Any]) -> str | None:
    try:
        return next(iter(inspect.signature(function).parameters), None)
    except ValueError:
        return None


@contextmanager
def _diverted(function: FunctionType, observe: Callable[..., Any]) -> Iterator[None]:
    """Changes the function object itself, so that no way of having imported or stored it escapes."""
    original = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    original.__kwdefaults__ = function.__kwdefaults__
    with (
        replaced(function, "__dict__", {**vars(function), "__signature__": inspect.signature(function)}),
        replaced(function, "__kwdefaults__", {"shadowed": partial(observe, original)}),
        replaced(function, "__code__", _forwarding(len(function.__closure__ or ()))),
    ):
        yield


def _forwarding(cells: int) -> CodeType:
    """A function takes only code with as many free variables as its closure has."""
    names = "".join(f"cell{number}, " for number in range(cells))
    scope: dict[str, Any] = {}
    source = f"""
def enclose({names}):
    def forward(*args, shadowed, **kwargs):
        __tracebackhide__ = True
        if False: ({names})
        return shadowed(*args, **kwargs)
    return forward
"""
    exec(compile(source, "<shadow>", "exec"), scope)
    code: CodeType = scope["enclose"](*range(cells)).__code__
    return code
