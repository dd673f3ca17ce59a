"""Identifies what a launch depends on: the content of the kernel's files, and the environment."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_LARGEST_READ_LIBRARY = 64 << 20
"""cuBLAS and its like are hundreds of megabytes, which every worker would read on every run."""
_LDD_SECONDS = 30
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
"""Nobody rebuilds these in the middle of a run, so they are read once and not watched."""
_SETTINGS = (
    b"FMHA_",
    b"TORCH",
    b"PYTORCH_",
    b"TRITON_",
    b"XLA_",
    b"JAX_",
    b"FLASH",
    b"CUDNN_",
    b"NVIDIA_TF32",
)
"""The variables that begin so choose among a library's kernels."""
_READS_VARIABLE = re.compile(rb"""(?:environ|getenv)[\w.]*[(\[]\s*["'](\w+)["']""")
_PLACES = {b"TORCHINDUCTOR_CACHE_DIR", b"TRITON_CACHE_DIR", b"TORCH_HOME", b"TORCH_EXTENSIONS_DIR"}
_SET_BY_US = {b"FMHA_THREADS", b"OMP_NUM_THREADS", b"CUDA_VISIBLE_DEVICES"}


class Fingerprint:
    def __init__(self, sources: Iterable[Path]) -> None:
        own = list(sources)
        own += sorted({program for file in own for program in _started_programs(file)} - set(own))
        linked = sorted({library for file in own for library in _linked_libraries(file)})
        built = [file for file in linked if not str(file).startswith(_SYSTEM_FOLDERS)]
        self._stamps = {file: _stamp(file) for file in (*own, *built)}
        self._digest: str | None = None
        self.build: str | None = None
        """Equal on two machines that hold the same build of the kernel."""
        if not own:
            return
        with suppress(OSError):
            contents = sorted(map(_content, own))
            identities = {file: _library_identity(file) for file in linked}
            undated = sorted(identities[file].partition("@")[0] for file in built)
            self._digest = _digest_of([*contents, *identities.values(), _harness(), _variables_read(own)])
            self.build = _digest_of(contents + undated)[:16]

    def current(self) -> str | None:
        """None if a file can't be read, or has changed in this run: then we can't say what ran."""
        if self._digest and any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            self._digest = None
        return self._digest


class Variables:
    """Ours, and those that a test has changed. The rest differ between shells that mean the same."""

    def __init__(self) -> None:
        self._first = _environment()
        self._ours = {name for name in self._first if name.startswith(_SETTINGS)} - _SET_BY_US - _PLACES

    def current(self) -> list[tuple[bytes, bytes | None]]:
        now = _environment()
        changed = {name for name, _ in now.items() ^ self._first.items() if not name.startswith(b"PYTEST_")}
        return [(name, now.get(name)) for name in sorted(changed | self._ours)]


def _digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()


@cache
def _harness() -> str:
    """A pass means nothing once the cases, the flags, the oracle or the reading of a verdict has changed."""
    files = Path(__file__).parents[1].rglob("*")
    return _digest_of(sorted(_content(file) for file in files if file.suffix in (".py", ".toml", ".csv")))


def _variables_read(sources: Iterable[Path]) -> list[tuple[bytes, bytes]]:
    python = (file.read_bytes() for file in sources if file.suffix == ".py")
    names = {name for text in python for name in _READS_VARIABLE.findall(text)} - _SET_BY_US
    return [(name, os.environb[name]) for name in sorted(names) if name in os.environb]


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


def _started_programs(file: Path) -> Iterator[Path]:
    """Those that a script names: a launcher stays the same while the binary behind it is rebuilt."""
    with suppress(OSError), file.open("rb") as stream:
        if os.access(file, os.X_OK) and stream.read(2) == b"#!":
            for word in map(os.fsdecode, set(re.findall(rb"[\w./+-]+", stream.read(1 << 16)))):
                paths = (Path(word).absolute(), file.parent / word.lstrip("/"))  # as after $(dirname $0)
                programs = (path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK))
                yield from (path for path in programs if not str(path).startswith(("/bin/", "/usr/bin/")))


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
