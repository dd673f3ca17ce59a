"""Identifies what a launch depends on: the content of the kernel's files, and the environment."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_LARGEST_READ_LIBRARY = 64 << 20
"""cuBLAS and its like are hundreds of megabytes, which every worker would read on every run."""
_LDD_SECONDS = 30
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
"""Nobody rebuilds these in the middle of a run, so they are read once and not watched."""


class Fingerprint:
    def __init__(self, sources: Iterable[Path]) -> None:
        own = list(sources)
        linked = sorted({library for file in own for library in _linked_libraries(file)})
        watched = [file for file in linked if not str(file).startswith(_SYSTEM_FOLDERS)]
        self._stamps = {file: _stamp(file) for file in (*own, *watched)}
        self._digest: str | None = None
        with suppress(OSError):
            parts = sorted(map(_content, own)) + [_library_identity(file) for file in linked]
            self._digest = hashlib.sha256(" ".join(parts).encode()).hexdigest() if own else None

    def current(self) -> str | None:
        """None if a file can't be read, or has changed in this run: then we can't say what ran."""
        if self._digest and any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            self._digest = None
        return self._digest


class Variables:
    """Ours, and those that a test has changed. The rest differ between shells that mean the same."""

    def __init__(self) -> None:
        self._first = _environment()
        self._ours = {name for name in self._first if name.startswith(b"FMHA_")} - {b"FMHA_THREADS"}

    def current(self) -> list[tuple[bytes, bytes | None]]:
        now = _environment()
        changed = {name for name, _ in now.items() ^ self._first.items() if not name.startswith(b"PYTEST_")}
        return [(name, now.get(name)) for name in sorted(changed | self._ours)]


def _environment() -> dict[bytes, bytes]:
    # Going through the mapping's own methods would cost a tenth of a small launch.
    return dict(getattr(os.environb, "_data", os.environb))


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _library_identity(file: Path) -> str:
    status = file.stat()
    return (
        f"{status.st_size}@{int(status.st_mtime)}"
        if status.st_size > _LARGEST_READ_LIBRARY
        else _content(file)
    )


def _linked_libraries(file: Path) -> list[Path]:
    """A thin driver stays the same while the library that holds its kernels is rebuilt."""
    try:
        with file.open("rb") as stream:
            if stream.read(4) != b"\x7fELF":
                return []
        listing = subprocess.run(["ldd", file], capture_output=True, timeout=_LDD_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    names = re.findall(r"^\s*(?:.* => )?(.*/.*) \(0x", listing.decode(errors="surrogateescape"), re.MULTILINE)
    return [Path(name).absolute() for name in names]
