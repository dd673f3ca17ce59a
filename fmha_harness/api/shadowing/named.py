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

import torch
from torch import Tensor

from fmha_harness.api.shadowing import huggingface, sdpa
from fmha_harness.api.shadowing.watcher import WatchedCall, Watcher, autocast_like, by_name, replaced
from fmha_harness.attention.features import PARAMETERS
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.signature import claimed_parameters
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.worker.loader import find_function
from fmha_harness.tensors.call import ArgumentError, UserCall, require, require_values, switched_on
from fmha_harness.tensors.encodings import SCALING


class NamedFunction:
    def __init__(self, function: Callable[..., Any] | str) -> None:
        self._function = _found(function) if isinstance(function, str) else function
        require(callable(self._function), "what shadow is to watch", function, "a function, or its name")
        self.name: str = getattr(self._function, "__name__", type(self._function).__name__)
        self.is_torchs_own = self._function is sdpa.TORCHS_OWN
        if self.is_torchs_own:  # it is watched in any case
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
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if self._is_of_transformers:
            return huggingface.observe(watcher, self.name, function, self, *args, **kwargs)
        run = partial(function, *args, **kwargs)
        try:
            arguments = self._by_name(args, kwargs)
        except TypeError:
            return run()  # which raises it as the function's own
        others = [name for name in list(arguments)[3:] if not self._is_known(name)]
        unknown = [name for name in others if not self._is_default(name, arguments[name])]
        names = ", ".join(others)
        note = names and f"note: the contract has no {names}, so the reference takes no account of that"
        outputs = self._outputs(arguments)
        return watcher.observe(
            WatchedCall(self.name, run, arguments, self._read, unknown, outputs, self, note)
        )

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        positional = [name for name, p in self._signature.parameters.items() if p.kind < p.VAR_POSITIONAL]
        return by_name(positional, bound.args, bound.kwargs)

    def _is_feature(self, name: str) -> bool:
        """A function may also take the contract's parameters as `**kwargs`."""
        if name in self._signature.parameters:
            return any(name == parameter.name for parameter in self._claimed.values())
        return any(name in parameter.names for parameter in PARAMETERS.values())

    def _is_known(self, name: str) -> bool:
        return self._is_feature(name) or name in dict(self._claims.declares("vary") or ())

    def _is_default(self, name: str, value: object) -> bool:
        default = self._signature.parameters[name].default if name in self._signature.parameters else None
        return value is default or (
            isinstance(value, int | float | str | tuple) and repr(value) == repr(default)
        )

    def _outputs(self, arguments: dict[str, Any]) -> dict[str, int | None]:
        """Besides `out` and the new rows of a cache, arguments of its own may be workspaces."""
        k, v, *others = list(arguments)[1:]
        outputs: dict[str, int | None] = {
            name: None for name in others if not self._is_feature(name) or name in PARAMETERS["out"].names
        }
        new = [arguments.get(name) for name in ("k_new", "v_new") if self._is_feature(name)]
        if len(new) == 2 and isinstance(new[0], Tensor) and isinstance(new[1], Tensor):
            outputs |= {k: new[0].numel(), v: new[1].numel()}
            if (
                getattr(arguments[k], "dtype", None) != new[0].dtype
            ):  # it is judged by the cache that it leaves
                outputs |= dict.fromkeys((k, v, *(name for name in others if name in SCALING)))
        return outputs

    def _read(self, arguments: dict[str, Any], result: Any) -> list[UserCall]:
        features = switched_on({n: value for n, value in list(arguments.items())[3:] if self._is_feature(n)})
        out: Any
        out, *more = result if isinstance(result, tuple | list) and result else (result,)
        out = features.get("out", out) if out is None else out
        qkv: list[Tensor] = list(arguments.values())[:3]
        for name, tensor in zip((*"qkv", "the output"), (*qkv, out), strict=True):
            require_values(name, tensor)
        if "return_lse" in features:
            require_values("lse", next(iter(more), None))
        q, k, v = autocast_like(out, *qkv)
        dense = next((layout for layout in self._claims.layouts if layout in ("bhsd", "bshd")), "bhsd")
        call = UserCall(
            q=q,
            k=k,
            v=v,
            out=out,
            lse=more[0] if "return_lse" in features else None,
            layout="thd" if "cu_seqlens_q" in features else dense,
            features={name: value for name, value in features.items() if name not in ("out", "return_lse")},
            empty_rows=self._claims.declares("empty_rows") or "zeros",
            claims=self._claims.on_device(q.device.type),
        )
        return [call]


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
