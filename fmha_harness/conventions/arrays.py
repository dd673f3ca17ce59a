"""Calls a function of NumPy's, JAX's or another library's arrays with torch's tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils.dlpack import from_dlpack

LIBRARIES = {"jax": "jax.numpy", "cupy": "cupy", "torch": "torch", "numpy": "numpy"}
"""Each with its module that has `from_dlpack`. A file that uses several is likeliest to be for the first."""


def libraries_of(function: Any) -> list[str]:
    """The modules whose arrays it may take, the likeliest first: those that its file imports, and torch."""
    function = inspect.unwrap(getattr(function, "__self__", function))
    scope = getattr(function, "__globals__", None) or getattr(inspect.getmodule(function), "__dict__", {})
    modules = [value for value in scope.values() if isinstance(value, ModuleType)]
    names = [module.__name__ for module in modules]
    names += [str(getattr(value, "__module__", "")) for value in scope.values() if callable(value)]
    packages = {name.partition(".")[0] for name in names}
    known = [module for package, module in LIBRARIES.items() if package in packages]
    others = [module.__name__ for module in modules if "from_dlpack" in vars(module)]
    others = [name for name in others if name.partition(".")[0] not in LIBRARIES]
    return known[: known.index("torch") + 1] if "torch" in known else [*others, *known, "torch"]


def with_arrays(function: Callable[..., Any], library: str) -> Callable[..., Any]:
    """The arrays share the tensors' memory where the library allows that."""

    def as_array(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if library == "numpy":
            return value.detach().numpy()
        return import_module(library).from_dlpack(value.detach().contiguous())

    def call(*args: Any, **keywords: Any) -> Any:
        return _as_tensors(function(*map(as_array, args), **{n: as_array(v) for n, v in keywords.items()}))

    return call


def _as_tensors(result: Any) -> Any:
    if isinstance(result, tuple | list):
        return tuple(map(_as_tensors, result))
    if isinstance(result, Mapping):
        return {name: _as_tensors(value) for name, value in result.items()}
    if hasattr(result, "__dlpack__") and not isinstance(result, Tensor):
        is_numpy = type(result).__module__ == "numpy"  # whose strides may be negative, which torch's can't
        return from_dlpack(result.copy() if is_numpy else result)
    return result
