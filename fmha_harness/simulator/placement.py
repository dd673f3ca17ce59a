"""Makes tensors seem to be on the GPU. Every tensor stays in the CPU's memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from fmha_harness.simulator.state import State

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_TENSOR: Any = Tensor
_QUERIES: dict[Any, tuple[Any, Any]] = {
    _TENSOR.device.__get__: (GPU, CPU),
    _TENSOR.is_cuda.__get__: (True, False),
    _TENSOR.is_cpu.__get__: (False, True),
    Tensor.get_device: (0, -1),
}
"""Each has its answer on the GPU, and on the host."""
_MAY_MIX = {
    "copy_",
    "__getitem__",
    "__setitem__",
    "index_put_",
    "to",
    "type_as",
    "view_as",
    "expand_as",
    "set_",
}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class CudaMode(TorchFunctionMode):
    """Sees each call of torch's, and keeps track of which tensors the caller takes to be on the host."""

    def __init__(self, state: State, *, refuses_mixing: bool = False) -> None:
        super().__init__()
        self._state, self._refuses_mixing = state, refuses_mixing
        self.default_is_gpu = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func in _QUERIES:
            return func(*args) if args[0].is_meta else _QUERIES[func][self._is_on_host(args[0])]
        if func is Tensor.data_ptr:
            self._state.known.exposed.add(args[0].untyped_storage())
        elif func in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return self._move(name, args[0], args[1:], kwargs)
        elif func in (Tensor.pin_memory, Tensor.record_stream):
            return args[0]
        elif func is torch.device:
            return GPU if args and isinstance(args[0], int) else func(*args, **kwargs)
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        on_host = [self._is_on_host(tensor) for tensor in tensors]
        if self._refuses_mixing and name not in _MAY_MIX:
            self._refuse_mixing(name, tensors, on_host)
        if (device := kwargs.get("device")) is not None:
            to_host, kwargs["device"] = not is_gpu(device), CPU if is_gpu(device) else device
        elif func in _device_constructors() and not tensors:
            to_host = not self.default_is_gpu
        else:
            to_host = all(on_host)
        is_pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        if device is not None and tensors and result is tensors[0] and to_host != on_host[0]:
            result = result.clone()
        if name in _UNINITIALISED and not torch.are_deterministic_algorithms_enabled() and not result.is_meta:
            result.untyped_storage().fill_(0xFF)  # in that mode torch has filled it
        if to_host and not is_pinned:  # a GPU can reach pinned memory
            self._state.on_host.update(t.untyped_storage() for t in _tensors_in([result]) if _has_storage(t))
        return result

    def _is_on_host(self, tensor: Tensor) -> bool:
        return _has_storage(tensor) and tensor.untyped_storage() in self._state.on_host

    def _refuse_mixing(self, name: str, tensors: list[Tensor], on_host: list[bool]) -> None:
        is_host_array = any(host and tensor.dim() for tensor, host in zip(tensors, on_host, strict=True))
        if not all(on_host) and (is_host_array or name == "numpy"):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu"
            )

    def _move(self, name: str, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        was_on_host, device = self._is_on_host(tensor), kwargs.pop("device", None)
        if name != "to":
            device, args, kwargs = name, (), {}
        elif args and isinstance(args[0], Tensor):
            device, args = CPU if self._is_on_host(args[0]) else GPU, (args[0].dtype, *args[1:])
        elif args and not isinstance(args[0], torch.dtype):
            device, args = args[0], args[1:]
        to_host = was_on_host if device is None else not is_gpu(device)
        result: Tensor = tensor.to(device if to_host and device is not None else CPU, *args, **kwargs)
        if result is tensor and to_host != was_on_host:
            result = tensor.clone()
        if to_host and _has_storage(result):
            self._state.on_host.add(result.untyped_storage())
        return result


def is_gpu(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and type(tensor) in (Tensor, torch.nn.Parameter)


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)
