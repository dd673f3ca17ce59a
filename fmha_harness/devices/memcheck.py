"""How a launch under compute-sanitizer's memcheck is told to leave overruns to that tool.

memcheck knows only the bounds of what `cudaMalloc` returned. An overrun into another tensor of torch's
caching allocator, or into one of the oracle's guard bands, stays within those bounds.
"""

import os

_NO_CACHING, _NO_GUARDS = "PYTORCH_NO_CUDA_MEMORY_CACHING", "FMHA_NO_GUARD_BANDS"
VARIABLES = {_NO_CACHING: "1", _NO_GUARDS: "cuda"}


def has_guard_bands(device_type: str) -> bool:
    return os.environ.get(_NO_GUARDS) != device_type


def caches_cuda_memory() -> bool:
    """Without that, torch can neither capture a graph that allocates nor share a tensor with a process."""
    return os.environ.get(_NO_CACHING) != "1"


def keep_caching_and_guards() -> None:
    """For this process alone, and only before its first CUDA allocation."""
    for name in VARIABLES:
        os.environ.pop(name, None)
