"""Makes torch look as if it had the simulated GPU. Every tensor stays in the CPU's memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.model import Model
from fmha_harness.simulator.state import State

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
_TENSOR: Any = Tensor
_QUERIES: dict[Any, tuple[Any, Any]] = {
    _TENSOR.device.__get__: (_GPU, _CPU),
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

Patch = tuple[Any, str, Any]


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
            return _GPU if args and isinstance(args[0], int) else func(*args, **kwargs)
        tensors = list(_tensors_in([*args, *kwargs.values()]))
        on_host = [self._is_on_host(tensor) for tensor in tensors]
        if self._refuses_mixing and name not in _MAY_MIX:
            self._refuse_mixing(name, tensors, on_host)
        if (device := kwargs.get("device")) is not None:
            to_host, kwargs["device"] = not _is_gpu(device), _CPU if _is_gpu(device) else device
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
            device, args = _CPU if self._is_on_host(args[0]) else _GPU, (args[0].dtype, *args[1:])
        elif args and not isinstance(args[0], torch.dtype):
            device, args = args[0], args[1:]
        to_host = was_on_host if device is None else not _is_gpu(device)
        result: Tensor = tensor.to(device if to_host and device is not None else _CPU, *args, **kwargs)
        if result is tensor and to_host != was_on_host:
            result = tensor.clone()
        if to_host and _has_storage(result):
            self._state.on_host.add(result.untyped_storage())
        return result


def _is_gpu(device: Any) -> bool:
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and type(tensor) in (Tensor, torch.nn.Parameter)


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)


class _Stream:
    """Every launch has ended when it returns, so nothing needs to wait."""

    cuda_stream, stream_id, device, device_index = 0, 0, _GPU, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def __enter__(self) -> _Stream:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stream)

    def __hash__(self) -> int:
        return 0

    def synchronize(self, *_: Any) -> None:
        pass

    wait = wait_event = wait_stream = synchronize

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> _Event:
        return event or _Event()


class _Event(_Stream):
    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end._time - self._time) * 1000


def _refuse_graph(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotSimulated("the simulator lacks CUDA graphs")


def _properties(model: Model) -> SimpleNamespace:
    return SimpleNamespace(
        name=model.name,
        major=model.capability[0],
        minor=model.capability[1],
        total_memory=model.memory,
        multi_processor_count=model.multiprocessors,
        warp_size=model.warp_size,
        shared_memory_per_block=model.shared_memory if model.is_amd else 48 << 10,
        shared_memory_per_block_optin=model.shared_memory,
        shared_memory_per_multiprocessor=model.shared_memory + (0 if model.is_amd else 1 << 10),
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        L2_cache_size=50 << 20,
        gcnArchName=model.architecture if model.is_amd else model.name,
    )


def patches(mode: CudaMode, model: Model) -> list[Patch]:
    """What to replace in torch, for all that a `TorchFunctionMode` does not see."""
    stream = _Stream()
    answers = {
        **dict.fromkeys(("is_available", "is_initialized"), True),
        **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("init", "_lazy_init", "synchronize", "set_device", "set_stream", "empty_cache")),
        **dict.fromkeys(("manual_seed", "manual_seed_all", "reset_peak_memory_stats")),
        **dict.fromkeys(("current_stream", "default_stream"), stream),
        **dict.fromkeys(("device", "device_of", "_DeviceGuard", "stream"), nullcontext()),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), 0),
        "device_count": 1,
        "get_device_name": model.name,
        "get_device_capability": model.capability,
        "get_device_properties": _properties(model),
        "is_bf16_supported": model.capability >= (8, 0),
        "is_current_stream_capturing": False,
        "mem_get_info": (model.memory, model.memory),
        "memory_snapshot": (),
    }
    classes = {"Stream": _Stream, "ExternalStream": _Stream, "Event": _Event, "CUDAGraph": _refuse_graph}

    def set_default_device(device: Any) -> None:
        mode.default_is_gpu = device is not None and _is_gpu(device)

    return [
        *((torch.cuda, name, _answering(answer)) for name, answer in answers.items()),
        *((torch.cuda, name, stand_in) for name, stand_in in classes.items()),
        *(
            (torch.cuda.nvtx, name, _answering(nullcontext()))
            for name in ("range", "range_push", "range_pop")
        ),
        (torch.version, "hip" if model.is_amd else "cuda", "7.0.0" if model.is_amd else "13.0"),
        (torch.version, "cuda" if model.is_amd else "hip", None),
        (torch, "set_default_device", set_default_device),
        (torch, "Generator", _Generator),
        (torch.autograd, "_engine_run_backward", _within(mode, torch.autograd._engine_run_backward)),  # type: ignore[attr-defined]
        (torch.library.Library, "impl", _registering_for_cpu(mode, torch.library.Library.impl)),
    ]


@contextmanager
def applied(changes: list[Patch]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for original in originals:
            setattr(*original)


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class _Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator.__new__(cls, "cpu") if _is_gpu(device) else torch._C.Generator(device)  # type: ignore[call-arg]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return _GPU


def _within(mode: CudaMode, function: Callable[..., Any]) -> Callable[..., Any]:
    """torch turns a mode off while it handles a call, but a backward pass or an operator is the kernel's
    code."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_on = mode in torch.overrides._get_current_function_mode_stack()
        with nullcontext() if is_on else mode:
            return function(*args, **kwargs)

    return call


def _registering_for_cpu(mode: CudaMode, register: Callable[..., None]) -> Callable[..., None]:
    """The dispatcher sees CPU tensors, so a custom operator's Python kernel for CUDA must serve those."""
    taken: set[tuple[str, str]] = set()

    def impl(library: Any, name: Any, function: Any, dispatch_key: str = "", **options: Any) -> None:
        key, operator = dispatch_key or library.dispatch_key, (library.ns, str(name))
        if library.ns == "aten" or function is torch.library.fallthrough_kernel or key == "Meta":
            register(library, name, function, dispatch_key, **options)
        elif key == "CUDA":
            taken.add(operator)
            register(library, name, _within(mode, function), "CPU", **options | {"allow_override": True})
        elif key != "CPU" or operator not in taken:
            register(library, name, _within(mode, function), dispatch_key, **options)

    return impl
