"""Stands in for Triton's driver and for its compiled kernels. Triton's JIT specializes and caches as
usual."""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.runtime import _allocation

from fmha_harness.simulator.clock import compiling
from fmha_harness.simulator.compiling import TargetCompiler
from fmha_harness.simulator.coverage import KernelLines
from fmha_harness.simulator.grid import GridRunner
from fmha_harness.simulator.ir import Module, Type
from fmha_harness.simulator.lowering import lower
from fmha_harness.simulator.state import State

_LARGEST_GRID = ((1 << 31) - 1, 65535, 65535)


class _Runnable(NamedTuple):
    module: Module
    runner: GridRunner
    lines: KernelLines


class Driver:
    def __init__(self, state: State) -> None:
        self.state, model = state, state.model
        self._target = GPUTarget("hip" if model.is_amd else "cuda", model.architecture, model.warp_size)
        self._backend = triton.compiler.make_backend(self._target)
        self._lowered: dict[str, _Runnable] = {}
        self.compiler = TargetCompiler(model, self._backend)
        properties = {
            "max_shared_mem": model.shared_memory,
            "multiprocessor_count": model.multiprocessors,
            "max_num_regs": 65536,
            "warpSize": model.warp_size,
            "arch": model.architecture,
        }
        self.utils = SimpleNamespace(get_device_properties=lambda device=0: dict(properties))

    def install(self) -> None:
        triton.runtime.driver._default = triton.runtime.driver._active = self
        triton.testing.do_bench = triton.testing.do_bench_cudagraph = run_once
        triton.compile = triton.compiler.compile = self.compile

    def compile(self, source: Any, target: Any = None, options: Any = None, **_: Any) -> SimulatedKernel:
        """Alignment and the number of warps or stages don't change the TTIR, so those share one lowering."""
        options = self._backend.parse_options(dict(options or {}))
        constants = [(path, getattr(value, "cache_key", value)) for path, value in source.constants.items()]
        key = f"{source.fn.cache_key} {source.signature} {constants} {options.debug}"
        if key not in self._lowered:
            module, statements, compiled = lower(source, self._backend, options)
            runner = GridRunner(module, has_tf32=self.state.model.has_tf32)
            self._lowered[key] = _Runnable(module, runner, KernelLines(module, statements, compiled))
        declared = [constant for constant in constants if source.fn.params[constant[0][0]].is_constexpr]
        path = (source.fn.cache_key, declared, options.num_warps, options.num_stages, options.num_ctas)
        return SimulatedKernel(self, source, options, self._lowered[key], path)

    def is_active(self) -> bool:
        return True

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: object) -> None:
        pass

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return self.state.model.capability

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        return run_once


def run_once(call: Callable[[], object], quantiles: Any = None, **_: Any) -> Any:
    """In place of a benchmark. A simulation has no meaningful time, so every call takes a millisecond."""
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


class SimulatedKernel:
    """What the JIT, and a kernel's own code, use of Triton's `CompiledKernel`."""

    function = packed_metadata = None
    n_regs, n_spills = 128, 0
    """Only a GPU's driver knows these."""

    def __init__(self, driver: Driver, source: Any, options: Any, runnable: _Runnable, path: object) -> None:
        self.src, self.name = source, source.name
        self.hash = hashlib.sha256(ascii(path).encode()).hexdigest()
        """Equal for specializations that differ only in what the compiler assumes of the arguments."""
        self._driver, self._options, self._runnable = driver, options, runnable

    @cached_property
    def metadata(self) -> Any:
        """Raises if the kernel does not fit the model."""
        with compiling():
            resources = self._driver.compiler.require_fit(self.src, self._options, self._runnable.module)
        return SimpleNamespace(
            **vars(self._options) | resources._asdict(),
            name=self.name,
            target=self._driver.get_current_target(),
        )

    @property
    def asm(self) -> Any:
        return self._driver.compiler.compile(self.src, self._options).asm

    def _init_handles(self) -> None:
        _ = self.metadata

    def launch_metadata(self, *_: Any) -> None:
        return None

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self.run(*(*grid, 1, 1)[:3], *[None] * 6, *arguments)

    def run(self, *given: Any) -> None:
        """It gets the grid, six things that only a real launcher needs, and the kernel's arguments."""
        state, (module, runner, lines) = self._driver.state, self._runnable
        with torch._C.DisableTorchFunction(), torch.no_grad():
            x, y, z = grid = tuple(map(operator.index, given[:3]))
            if state.is_cuda and (scratch := self.metadata.global_scratch_size):
                with torch._C._EnableTorchFunction():  # without an allocator, Triton raises
                    _allocation._allocator.get()(
                        scratch * math.prod(grid), self.metadata.global_scratch_align, 0
                    )
            if min(grid) <= 0:
                return
            if state.is_cuda and not state.model.is_amd and any(map(int.__gt__, grid, _LARGEST_GRID)):
                raise RuntimeError(
                    f"Triton Error [CUDA]: invalid argument: the grid {grid} of {self.name} "
                    f"is beyond {_LARGEST_GRID}"
                )
            arguments: list[tuple[str, Any]] = []
            for (name, type), value in zip(self._parameters(len(given[9:])), given[9:], strict=False):
                arguments += _flattened(name, type, value, module.parameters[len(arguments) :])
            state.note_launch(self.name, arguments)
            resident = state.model.most_resident(self._options.num_warps)
            runner.run(
                (x, y, z), arguments, state.known, resident, lambda launch: lines.add(launch, state.coverage)
            )

    def _parameters(self, count: int) -> list[tuple[str, Any]]:
        """Those that so many arguments are for. The last constexprs may be left out."""
        parameters = list(self.src.signature.items())
        variables = [(name, type) for name, type in parameters if type != "constexpr"]
        if count <= len(parameters) and all(type == "constexpr" for _, type in parameters[count:]):
            return parameters
        declared = [(p.name, self.src.signature[p.name]) for p in self.src.fn.params if not p.is_constexpr]
        if count not in (len(declared), len(variables)):
            raise TypeError(f"{self.name} takes {len(parameters)} arguments with its constexprs, not {count}")
        warning = (
            f"launches the compiled {self.name} without its constexprs. That was simulated, but on a GPU the "
            "installed Triton would raise, so use a release that the kernel's library supports"
        )
        self._driver.state.warnings[warning] = None
        return declared if count == len(declared) else variables


def _flattened(name: str, type: Any, value: Any, parameters: list[Type]) -> Iterator[tuple[str, Any]]:
    """The values of the TTIR's next parameters."""
    if isinstance(type, tuple):
        done = 0
        for at, (inner, part) in enumerate(zip(type, value, strict=True)):
            parts = list(_flattened(f"{name}[{at}]", inner, part, parameters[done:]))
            done += len(parts)
            yield from parts
    elif type.startswith("tensordesc"):
        sizes, flags = [*value.shape, *value.strides], [value.padding == "nan"]
        if parameters[len(sizes) + 2].element == "i1":
            flags.append(value.round_f32_to_tf32)
        yield from ((name, part) for part in (_tensor_of(value.base), *sizes, *flags, *sizes))
    elif type != "constexpr":
        yield name, _tensor_of(value)


def _tensor_of(value: Any) -> Any:
    """`triton.reinterpret` wraps one. Of any other object, Triton takes the address."""
    if isinstance(value, torch.Tensor) or not hasattr(value, "data_ptr"):
        return value
    return value.base if isinstance(getattr(value, "base", None), torch.Tensor) else value.data_ptr()
