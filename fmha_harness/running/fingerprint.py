"""Identifies what a kernel's launches depend on: its files, the harness, the packages and the environment."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from fmha_harness.kernels.environment import environment, names_a_session
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.running.dependencies import linked_libraries, named_files

_HARNESS = Path(__file__).resolve().parents[1]
_LARGEST_READ_LIBRARY = 64 << 20
"""cuBLAS and its like are hundreds of megabytes, which every worker would read on every run."""
_SYSTEM_FOLDERS = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")
"""Nobody rebuilds these in the middle of a run, and they differ between machines that hold one build."""
_BLOCK, _OVERLAP = 16 << 20, 256


class Fingerprint:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._environment = kernel, environment()
        self._installed = None if kernel.kind == "binary" else Installed()
        self._ignored = set(filter(names_a_session, self._environment))
        """The variables of a session, until one of the kernel's files is found to name them."""
        self._seen = set(kernel.sources())
        self._files = {file.resolve() for file in self._seen}
        pending = [file for file in self._files if not self._is_packaged(file)]
        while pending:
            named = [file for file in named_files(pending.pop()) - self._files if not self._is_packaged(file)]
            self._files.update(named)
            pending += named
        linked = {library for file in self._files for library in linked_libraries(file)} - self._files
        built = {file for file in linked if not str(file).startswith(_SYSTEM_FOLDERS)}
        self._stamps = {file: _stamp(file) for file in self._files | built}
        self._digest: str | None = None
        self.build: str | None = None
        """Equal on two machines that hold the same build of the kernel."""
        with suppress(OSError):
            own = {file for file in self._files if not self._is_packaged(file)}
            contents = {file: self._read(file) for file in own}
            contents |= {file: _if_large(file) or self._read(file) for file in self._stamps.keys() - own}
            others = (linked - built) | (self._installed.edited if self._installed else set())
            everything = contents | {file: _if_large(file) or _content(file) for file in others}
            if contents:
                self.build = _digest_of(sorted(part.partition("@")[0] for part in contents.values()))[:16]
                files = sorted((file.name, part) for file, part in everything.items())
                packages = self._installed and self._installed.digest
                self._digest = _digest_of([files, harness_digest(), packages])

    def current(self) -> str | None:
        """None once we can't say what ran: a file can't be read, has changed, or was not foreseen."""
        late = set(self._kernel.sources()) - self._seen
        self._seen |= late
        if any(file not in self._files and not self._is_packaged(file) for file in map(Path.resolve, late)):
            self._digest = None
        if self._digest and any(_stamp(file) != stamp for file, stamp in self._stamps.items()):
            self._digest = None
        return self._digest

    def variables(self) -> list[tuple[bytes, bytes]]:
        now = environment()
        ignored = {name for name in self._ignored if now.get(name) == self._environment[name]}
        if path := now.get(b"PYTHONPATH"):  # xdist puts a remote worker's own folder first
            now[b"PYTHONPATH"] = path.removeprefix(os.getcwdb() + os.pathsep.encode())
        return sorted(item for item in now.items() if item[0] not in ignored)

    def _is_packaged(self, file: Path) -> bool:
        return file.is_relative_to(_HARNESS) or bool(self._installed and str(file) in self._installed.files)

    def _read(self, file: Path) -> str:
        """Its digest. A variable that it names is no longer ignored."""
        digest, tail = hashlib.sha256(), b""
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK):
                digest.update(block)
                text, tail = tail + block, block[-_OVERLAP:]
                present = {start for start in {name[:5] for name in self._ignored} if start in text} - {b"_"}
                for name in [name for name in self._ignored if name[:5] in present]:
                    if re.search(rb"%s(?<!\w%s)(?!\w)" % (re.escape(name), re.escape(name)), text):
                        self._ignored.remove(name)
        return digest.hexdigest()


@cache
def harness_digest() -> str:
    """A pass means nothing once the cases, the flags, the oracle or the reading of a verdict has changed."""
    files = (file for file in _HARNESS.rglob("*") if file.suffix in (".py", ".toml", ".csv"))
    return _digest_of(sorted(map(_content, files)))[:16]


def _digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()


def _content(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _if_large(library: Path) -> str | None:
    status = library.stat()
    return f"{status.st_size}@{int(status.st_mtime)}" if status.st_size > _LARGEST_READ_LIBRARY else None


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


_OF_THIS_MACHINE = (".pyc", ".pth", "direct_url.json", ".dist-info/RECORD")


class Installed:
    def __init__(self) -> None:
        self.files: set[str] = set()
        self.edited: set[Path] = set()
        """Those that are newer than their record, which then no longer describes them."""
        rows = []
        for folder in {os.path.realpath(entry) for entry in sys.path}:
            for record in Path(folder).glob("*.dist-info/RECORD"):
                written = record.stat().st_mtime
                for row in os.fsdecode(record.read_bytes()).splitlines():
                    if (name := row.rsplit(",", 2)[0]).endswith(_OF_THIS_MACHINE) or name.startswith(
                        ("..", "/")
                    ):
                        continue
                    rows.append(row)
                    self.files.add(file := f"{folder}/{name}")
                    with suppress(OSError):
                        if int(os.stat(file).st_mtime) > written:
                            self.edited.add(Path(file))
        self.digest = hashlib.sha256(os.fsencode("\n".join(sorted(rows)))).hexdigest()
