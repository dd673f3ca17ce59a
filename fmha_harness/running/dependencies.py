"""The files that a kernel's file names: a launcher stays the same while what is behind it is rebuilt."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SOURCE = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp")
_CODE = (*_SOURCE, ".so", ".ptx", ".cubin")
_IMPORT = re.compile(r"\bfrom\s+([\w.]+)\s+import[\s(]+(\w+)|\bimport\s+([\w.]+)")
_SYSTEM_PROGRAMS = ("/bin/", "/usr/bin/")
_LDD_SECONDS = 30


def named_files(file: Path) -> set[Path]:
    """What a script or a source file may start, import or include. It may name more than it uses."""
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(2) == b"#!" or file.suffix in _SOURCE:
            stream.seek(0)
            paths = _candidates(file, os.fsdecode(stream.read(1 << 22)))
            return {Path(path).resolve() for path in set(paths) if _is_code(path)}
    return set()


def linked_libraries(file: Path) -> list[Path]:
    try:
        with file.open("rb") as stream:
            if stream.read(4) != b"\x7fELF":
                return []
        listing = subprocess.run(["ldd", file], capture_output=True, timeout=_LDD_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    names = re.findall(r"^\s*(?:.* => )?(.*/.*) \(0x", os.fsdecode(listing), re.MULTILINE)
    return [Path(name).absolute() for name in names]


def _candidates(file: Path, text: str) -> Iterator[str]:
    for word in set(re.findall(r"[\w./+-]+", text)):
        if file.suffix not in _SOURCE or word.endswith(_CODE):
            yield from (os.path.abspath(word), f"{file.parent}/{word}")  # as after $(dirname $0)
    roots = {*map(str, file.parents), ".", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
    for names in set(_IMPORT.findall(text)):
        parts = re.findall(r"\w+", " ".join(names))
        for stem in ("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
            yield from (f"{root}/{stem}{ending}" for root in roots for ending in (".py", "/__init__.py"))


def _is_code(path: str) -> bool:
    return os.path.isfile(path) and (
        path.endswith(_CODE) or (os.access(path, os.X_OK) and not path.startswith(_SYSTEM_PROGRAMS))
    )
