"""Compiles a kernel for the simulated model, to learn whether it would launch there.

That is slow, so one compilation stands for all specializations with the same tiles and types. It is that of
the best aligned arguments, for which Triton pipelines the most loads and needs the most shared memory. The
first of a kernel and its types goes on to machine code. The others stop when shared memory is laid out. The
conversion to LLVM, LLVM itself and the assembler would take many times as long.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import msgspec
from triton._C.libtriton import get_cache_invalidating_env_vars, llvm, nvidia
from triton.compiler import compiler
from triton.runtime.cache import get_cache_key, get_cache_manager
from triton.runtime.errors import OutOfResources

from fmha_harness.simulator.ir import Module
from fmha_harness.simulator.lowering import front_end
from fmha_harness.simulator.model import Model
from fmha_harness.simulator.numbers import is_known, size_of

_MOST_THREADS = 1024
_TENSOR_MEMORY_COLUMNS = 512
_CACHED = "fmha-harness-resources.json"


class Resources(NamedTuple):
    """By their names in Triton's metadata."""

    shared: int
    num_warps: int
    tmem_size: int
    global_scratch_size: int
    global_scratch_align: int


class _PassesDone(Exception):
    pass


class TargetCompiler:
    def __init__(self, model: Model, backend: Any) -> None:
        self._model, self._backend = model, backend
        self._outcomes: dict[Hashable, Resources | Exception] = {}
        self._assembled: set[Hashable] = set()

    def require_fit(self, source: Any, options: Any, module: Module) -> Resources:
        """Raises what Triton would raise on the model."""
        pointers = (type for type in source.signature.values() if str(type).startswith("*"))
        kind = (source.fn.cache_key, frozenset(type for type in pointers if "f" in type))
        key: Hashable = (kind, options.hash(), _tiles(module))
        if _most_shared_memory(module, options) > self._model.shared_memory:
            key = (key, _odd_constants(source))  # a size that is a constant bears on the alignment too
        outcome = self._outcome(key, _aligned(source), options)
        if isinstance(outcome, Exception):
            outcome = self._outcome((source.hash(), options.hash()), source, options)
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)
        if kind not in self._assembled:
            self.compile(source, options)
            self._assembled.add(kind)
        return outcome

    def compile(self, source: Any, options: Any) -> Any:
        return compiler.compile(source, self._backend.target, vars(options))

    def _outcome(self, key: Hashable, source: Any, options: Any) -> Resources | Exception:
        if key not in self._outcomes:
            try:
                self._outcomes[key] = self._within_limits(self._cached_resources(source, options))
            except Exception as error:
                self._outcomes[key] = error
                if str(error).startswith("PassManager"):  # which names neither the kernel nor the GPU
                    message = (
                        f"a pass of Triton's compiler failed on {source.name}, for the {self._model.name}"
                    )
                    self._outcomes[key] = RuntimeError(f"{message}; its output says where")
        return self._outcomes[key]

    def _cached_resources(self, source: Any, options: Any) -> Resources:
        key = get_cache_key(source, self._backend, options, get_cache_invalidating_env_vars())
        cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        if file := cache.get_file(_CACHED):
            return msgspec.json.decode(Path(file).read_bytes(), type=Resources)
        resources = self._resources(source, options)
        cache.put(msgspec.json.encode(resources), _CACHED)
        return resources

    def _resources(self, source: Any, options: Any) -> Resources:
        stages: dict[str, Any] = {}
        self._backend.add_stages(stages, options, source.language)
        module, metadata = (
            front_end(source, self._backend, options),
            {"target": self._backend.target, **vars(options)},
        )
        module = stages["ttgir"](stages["ttir"](module, metadata), metadata)

        def run_passes_so_far(passes: Any, *_: Any) -> None:
            passes.run(module, "make_llir")
            raise _PassesDone

        # Both back ends call `init_targets` between their last pass and their first use of LLVM. NVIDIA's can
        # stop before its slowest pass, which in some releases also lays out the global scratch memory.
        stop = patch.object(llvm, "init_targets", side_effect=_PassesDone)
        if not self._model.is_amd and "global_scratch" not in str(module):
            stop = patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", side_effect=run_passes_so_far)
        with stop, suppress(_PassesDone):
            stages["llir"](module, metadata)
        return Resources(
            shared=module.get_int_attr("ttg.shared"),
            num_warps=module.get_int_attr("ttg.total-num-warps") or options.num_warps,
            tmem_size=module.get_int_attr("ttg.tensor_memory_size") or 0,
            global_scratch_size=module.get_int_attr("ttg.global_scratch_memory_size") or 0,
            global_scratch_align=module.get_int_attr("ttg.global_scratch_memory_alignment") or 1,
        )

    def _within_limits(self, resources: Resources) -> Resources:
        for name, needed, limit in (
            ("shared memory", resources.shared, self._model.shared_memory),
            ("tensor memory", resources.tmem_size, _TENSOR_MEMORY_COLUMNS),
            ("threads", resources.num_warps * self._model.warp_size, _MOST_THREADS),
        ):
            if needed > limit:
                raise OutOfResources(needed, limit, name)
        return resources


def _tiles(module: Module) -> tuple[Hashable, ...]:
    """What decides the shared memory: the matrix products, the loads of matrices, and the loops around
    them."""
    tiles: list[tuple[Any, ...]] = []
    for operation in module.walk():
        if operation.name == "tt.dot" or (operation.name == "tt.load" and len(operation.type.shape) > 1):
            tiles.append((operation.name, operation.operand_types[0], operation.type))
        elif operation.name == "scf.for":
            tiles.append((operation.name,))
    return tuple(sorted(tiles))


def _most_shared_memory(module: Module, options: Any) -> int:
    """If every load were pipelined, and the largest tile changed its layout beside them."""
    loads = [op.type for op in module.walk() if op.name == "tt.load" and is_known(op.type.element)]
    largest = max((type.size for op in module.walk() for type in op.result_types), default=0)
    return int(options.num_stages * sum(type.size * size_of(type.element) for type in loads) + 4 * largest)


def _odd_constants(source: Any) -> frozenset[Hashable]:
    constants = source.constants.items()
    return frozenset(path for path, value in constants if type(value) is int and value > 1 and value % 8)


def _aligned(source: Any) -> Any:
    """With every integer and pointer that Triton may specialize taken as a multiple of 16."""
    aligned, divisible = copy.copy(source), ["tt.divisibility", 16]
    aligned.attrs = {
        path: attributes if divisible in attributes or path in source.constants else [*attributes, divisible]
        for path, attributes in source.attrs.items()
    }
    return aligned
