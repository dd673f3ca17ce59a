"""Stands in for `torch.cuda`, and for the other parts of torch that ask whether there is a GPU."""

from __future__ import annotations

import struct
import sys
import time
import traceback
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.simulator.model import Model
from fmha_harness.simulator.placement import CPU, GPU, CudaMode, is_gpu
from fmha_harness.simulator.state import State

_REMEMBERED_STATES = 256
Patch = tuple[Any, str, Any]

_ABSENT = object()


class _Nothing(ContextDecorator):
    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class _Stream:
    """Every launch has ended when it returns, so nothing needs to wait."""

    cuda_stream, stream_id, device, device_index = 0, 0, GPU, 0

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
        uuid=uuid.UUID(int=0),
        L2_cache_size=50 << 20,
        gcnArchName=model.architecture if model.is_amd else model.name,
    )


def patches(mode: CudaMode, state: State) -> list[Patch]:
    """What to replace in torch, for all that a `TorchFunctionMode` does not see."""
    model, stream, generator = state.model, _Stream(), _PhiloxGenerator(GPU)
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
        "get_arch_list": [model.architecture if model.is_amd else f"sm_{model.architecture}"],
    }
    classes = {"Stream": _Stream, "ExternalStream": _Stream, "Event": _Event, "CUDAGraph": _refuse_graph}

    accelerator = {"is_available": True, "current_accelerator": torch.device("cuda"), "device_count": 1}
    accelerator |= {"current_device_index": 0, "current_stream": stream, "synchronize": None}
    ranges = ("range", "range_push", "range_pop", "mark")
    return [
        *((torch.cuda, name, _answering(answer)) for name, answer in answers.items()),
        *((torch.cuda, name, stand_in) for name, stand_in in classes.items()),
        *((torch.cuda.nvtx, name, _answering(_Nothing())) for name in ranges),
        *((torch.accelerator, name, _answering(answer)) for name, answer in accelerator.items()),
        (torch._C, "_cuda_getCurrentRawStream", _answering(0)),
        (torch.cuda, "default_generators", (generator,)),
        (torch.cuda, "get_rng_state", lambda device=None: generator.get_state()),
        (torch.cuda, "set_rng_state", lambda saved, device=None: generator.set_state(saved)),
        (torch.version, "hip" if model.is_amd else "cuda", "7.0.0" if model.is_amd else "13.0"),
        (torch.version, "cuda" if model.is_amd else "hip", None),
        (torch, "Generator", _Generator),
        *_wrappers(mode, state),
    ]


def _wrappers(mode: CudaMode, state: State) -> list[Patch]:
    """The patches that go on to torch's own code."""
    hooks: Any = torch.autograd.graph.saved_tensors_hooks
    start_hooks, start_autocast = hooks.__init__, torch.autocast.__init__
    from_numpy, device_module = torch.from_numpy, torch.get_device_module

    def set_default_device(device: Any) -> None:
        mode.default_is_gpu = device is not None and is_gpu(device)

    def autocast(self: Any, device_type: str, dtype: Any = None, *others: Any, **options: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *others, **options)

    def on_host(array: Any) -> torch.Tensor:
        tensor = from_numpy(array)
        state.on_host.add(tensor.untyped_storage())
        return tensor

    def not_compiled(function: Any = None, **options: Any) -> Any:
        @wraps(function)
        def eager(*args: Any, **kwargs: Any) -> Any:
            state.warnings[
                "uses torch.compile, which the simulator leaves out: that code ran as it is written"
            ] = None
            return function(*args, **kwargs)

        return (
            not_compiled if function is None else function if isinstance(function, torch.nn.Module) else eager
        )

    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    return [
        (torch, "set_default_device", set_default_device),
        (torch, "get_default_device", lambda: GPU if mode.default_is_gpu else CPU),
        (torch, "get_device_module", lambda device="cuda": device_module(device or "cuda")),
        (torch, "from_numpy", on_host),
        (torch, "compile", not_compiled),
        (torch.autocast, "__init__", autocast),
        *(
            (torch, name, _asking_of_cpu(getattr(torch, name)))
            for name in ("is_autocast_enabled", "get_autocast_dtype")
        ),
        (
            hooks,
            "__init__",
            lambda self, pack_hook, unpack_hook: start_hooks(
                self, _within(mode, pack_hook), _within(mode, unpack_hook)
            ),
        ),
        (torch.autograd, "_engine_run_backward", _within(mode, run_backward)),
        (torch.library.Library, "impl", _registering_for_cpu(mode, torch.library.Library.impl)),
    ]


def _asking_of_cpu(query: Callable[[str], Any]) -> Callable[..., Any]:
    return lambda device_type="cuda": query("cpu" if device_type == "cuda" else device_type)


@contextmanager
def applied(changes: list[Patch]) -> Iterator[None]:
    originals = [(owner, name, getattr(owner, name, _ABSENT)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for owner, name, original in originals:
            delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def _answering(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator.__new__(cls, "cpu") if is_gpu(device) else torch._C.Generator(device)  # type: ignore[call-arg]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return GPU


class _PhiloxGenerator(_Generator):
    """CUDA's default one, whose state is a seed and an offset. It follows `torch.manual_seed`."""

    def __init__(self, device: torch.device) -> None:
        self._earlier: dict[int, Tensor] = {}

    def initial_seed(self) -> int:
        return torch.default_generator.initial_seed()

    def manual_seed(self, seed: int) -> Any:
        torch.default_generator.manual_seed(seed)
        return self

    def get_offset(self) -> int:
        state = torch.default_generator.get_state()
        offset = 4 * (zlib.crc32(bytes(state.tolist())) >> 8)
        self._earlier = dict([*self._earlier.items(), (offset, state)][-_REMEMBERED_STATES:])
        return offset

    def set_offset(self, offset: int) -> Any:
        """To an earlier one, as in a backward pass, or else onwards."""
        if offset in self._earlier:
            torch.default_generator.set_state(self._earlier[offset])
        else:
            torch.rand(1, device="cpu")
        return self

    def get_state(self) -> Tensor:
        packed = struct.pack("=QQ", self.initial_seed(), self.get_offset())
        return torch.tensor(list(packed), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> Any:
        return self.set_offset(struct.unpack("=QQ", bytes(state.tolist()))[1])


def _within(mode: CudaMode, function: Callable[..., Any]) -> Callable[..., Any]:
    """torch turns a mode off while it handles a call, but a backward pass or an operator is the kernel's
    code."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_on = mode in torch.overrides._get_current_function_mode_stack()
        with nullcontext() if is_on else mode:
            return function(*args, **kwargs)

    return call


def _is_torch_importing() -> bool:
    frames = (
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>"
    )
    return str(next((frame.f_globals.get("__name__") for frame in frames), "")).startswith("torch.")


def _registering_for_cpu(mode: CudaMode, register: Callable[..., None]) -> Callable[..., None]:
    """The dispatcher sees CPU tensors, so a custom operator's Python kernel for CUDA must serve those."""
    taken: set[tuple[str, str]] = set()

    def impl(library: Any, name: Any, function: Any, dispatch_key: str = "", **options: Any) -> None:
        key, operator = dispatch_key or library.dispatch_key, (library.ns, str(name))
        if (
            _is_torch_importing()
            or library.ns == "aten"
            or function is torch.library.fallthrough_kernel
            or key == "Meta"
        ):
            register(library, name, function, dispatch_key, **options)
        elif key == "CUDA":
            taken.add(operator)
            register(library, name, _within(mode, function), "CPU", **options | {"allow_override": True})
        elif key != "CPU" or operator not in taken:
            register(library, name, _within(mode, function), dispatch_key, **options)

    return impl
