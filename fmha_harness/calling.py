"""The one way in which a kernel's code is run, in the oracle's process or in a process of its own.

An exported reproducer gets a copy of this file, so it imports only torch.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

POISON = 0xFF
"""In every byte, this is NaN in each floating-point format and -1 in each integer one."""
_ALLOCATING = ("empty.memory_format", "empty_strided")
"""torch's other operators for uninitialised memory call these two."""
_LARGEST_SMALL_BLOCK = 1 << 20
"""The caching allocator serves larger requests from another pool."""
_poisoning: ContextVar[ExitStack] = ContextVar("poisoning")


class KernelRaised(Exception):
    """Its cause is the kernel's exception, as opposed to one of ours."""

    hint: Any = None
    """The oracle's hint at a declaration under which the case would pass."""
    probe: str | None = None


@contextmanager
def running_kernel(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Around the kernel's code. Its `torch.empty` holds NaN, so an unwritten element can't be right by luck.

    It waits for the device, so that an asynchronous error is charged to the kernel.
    """
    if seed is not None:
        # `torch.manual_seed` would also record a stack trace for each accelerator that is not in use.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device.type).manual_seed(seed)
    with ExitStack() as poisoning:
        poisoning.enter_context(
            _deterministic_mode() if device.type == "cpu" else poisoned_allocations(device)
        )
        token = _poisoning.set(poisoning)
        try:
            yield
            synchronize(device)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit too
            raise KernelRaised from error
        finally:
            _poisoning.reset(token)


def stop_poisoning() -> None:
    """For the rest of this call of the kernel, which is timed."""
    if poisoning := _poisoning.get(None):
        poisoning.close()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device.type).synchronize()


@contextmanager
def _deterministic_mode() -> Iterator[None]:
    """In it torch fills all fresh memory. On an accelerator it would also change the kernels that run."""
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public switch imports the compiler
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


@contextmanager
def poisoned_allocations(device: torch.device) -> Iterator[None]:
    """Fills each tensor that torch's allocating operators return, whether Python or C++ called them."""
    if device.type == "cuda":
        _poison_free_blocks(device)
    if not hasattr(torch.library, "get_kernel"):  # before torch 2.9
        yield
        return
    key = torch._C._dispatch_key_for_device(device.type)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that an operator is overridden
            for name in _ALLOCATING:
                original = torch.library.get_kernel(f"aten::{name}", key)
                library.impl(name, partial(_filled, original.call_boxed), key, with_keyset=True)
        yield


def _filled(allocate: Callable[..., torch.Tensor], *arguments: Any, **options: Any) -> torch.Tensor:
    tensor = allocate(*arguments, **options)
    if tensor.numel():
        tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(POISON)
    return tensor


def _poison_free_blocks(device: torch.device) -> None:
    """For code that goes to the caching allocator directly, as torch.compile's does."""
    ours = ((0, 0), torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)
    sizes: list[int] = []
    for segment in torch.cuda.memory_snapshot():
        if (tuple(segment["segment_pool_id"]), segment["device"], segment["stream"]) == ours:
            for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
                step = _LARGEST_SMALL_BLOCK if segment["segment_type"] == "small" else size
                sizes += [min(step, size - start) for start in range(0, size, step)]
    # Each request fits a free block exactly, and is held so that the next one takes another.
    held = [torch.full((size,), POISON, dtype=torch.uint8, device=device) for size in sorted(sizes)[::-1]]
    held.clear()
