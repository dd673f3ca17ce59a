"""What a kernel is made of: the files that it has imported or read, and its libraries' versions."""

from __future__ import annotations

import os
import sys
from importlib.metadata import PackageNotFoundError, version
from types import FrameType
from typing import Any

from fmha_harness.kernels.worker.ownership import belongs_to_kernel, is_stdlib

_LIBRARIES = ("torch", "triton", "jax", "onnxruntime", "flash_attn", "flash_attn_3", "flashinfer")
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib", "linecache")
_LOADERS = ("numpy.lib", "torch.serialization", "torch._ops", "torch.utils.cpp_extension")
"""These open a file for their caller."""


class Provenance:
    """Made before the kernel is loaded, in the process that loads it."""

    def __init__(self) -> None:
        self._before = frozenset(sys.modules)
        self._modules = set(self._before)
        self._opened: set[str] = set()
        self._told: set[str] = set()
        sys.addaudithook(self._audit)

    def new_files(self) -> list[bytes]:
        files, self._opened = self._opened, set()
        for name in sys.modules.keys() - self._modules:
            self._modules.add(name)
            namespace = getattr(sys.modules.get(name), "__dict__", {})
            if isinstance(file := namespace.get("__file__"), str) and belongs_to_kernel(namespace):
                files.add(os.path.abspath(file))
        files -= self._told
        self._told |= files
        return [os.fsencode(file) for file in sorted(files) if os.path.isfile(file)]

    def versions(self) -> dict[str, str]:
        """Of the frameworks, and of each package that was imported while the kernel was loaded."""
        came = (name for name in sys.modules.keys() - self._before if "." not in name and not is_stdlib(name))
        found = {name: _version(name) for name in sorted({*_LIBRARIES, *came}) if sys.modules.get(name)}
        return {name: number for name, number in found.items() if number != "0" or name in _LIBRARIES}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "ctypes.dlopen" or (event == "open" and _only_reads(arguments[2])):
            path = arguments[0]
            if isinstance(path, str | bytes | os.PathLike) and _is_for_kernel(sys._getframe().f_back):
                path = os.path.abspath(os.fsdecode(path))
                if not path.startswith(("/proc/", "/sys/", "/dev/")):
                    self._opened.add(path)


def _only_reads(flags: int) -> bool:
    return not flags & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT)


def _is_for_kernel(frame: FrameType | None) -> bool:
    """A framework's caches are not the kernel's files, and imports are seen in `sys.modules`."""
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_IMPORTERS):
            return False
        if not is_stdlib(module) and not module.startswith(_LOADERS):
            return belongs_to_kernel(frame.f_globals)
        frame = frame.f_back
    return False


def _version(name: str) -> str:
    try:
        return str(getattr(sys.modules[name], "__dict__", {}).get("__version__") or version(name))
    except PackageNotFoundError:
        return "0"
