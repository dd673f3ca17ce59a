"""The smallest case of each finding, kept in `.fmha/` to be tried first next time."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError, SetupError
from fmha_harness.kernels.names import absolute
from fmha_harness.replacing import replace_file

FOLDER, _VERSION = ".fmha", 1
_MOST_FAILURES, _MOST_BYTES = 100, 1 << 20


class SavedFailure(msgspec.Struct, frozen=True):
    title: str
    flags: list[str]
    is_adapted: bool = False
    """Whether the kernel was called through the conventions that had been read from it."""

    @property
    def case(self) -> FmhaArgs:
        return FmhaArgs.from_flags(self.flags)


class _File(msgspec.Struct):
    version: int
    kernel: str = ""
    failures: list[SavedFailure] = []


class SavedFailures:
    def __init__(self, kernel: str, root: Path) -> None:
        """`kernel` is its name from the root, so that the file holds in any checkout."""
        self._kernel = kernel
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", Path(kernel).name)[:60].strip("-")
        self.file = (
            root / FOLDER / f"{readable}-{hashlib.sha256(ascii(kernel).encode()).hexdigest()[:8]}.json"
        )
        self.failures = self._read() if self.file.exists() else []

    def add(self, new: Sequence[SavedFailure]) -> None:
        """The earlier ones stay, as regression tests. Raises OSError."""
        known = {failure.case for failure in self.failures}
        if added := [failure for failure in new if failure.case not in known]:
            failures = [*added, *self.failures][:_MOST_FAILURES]
            lines = ",\n".join(f"  {json.dumps(msgspec.to_builtins(failure))}" for failure in failures)
            head = f'"version": {_VERSION}, "kernel": {json.dumps(self._kernel)}'
            replace_file(self.file, [f'{{{head}, "failures": [\n{lines}\n]}}\n'.encode()])

    def _read(self) -> list[SavedFailure]:
        try:
            if self.file.stat().st_size > _MOST_BYTES:
                raise ValueError("it is above 1 MiB")
            content = json.loads(self.file.read_bytes())
            if isinstance(content, dict) and content.get("version", _VERSION) != _VERSION:
                raise SetupError(f"{self.file} is from another release; upgrade fmha-harness, or delete it")
            failures = msgspec.convert(content, _File).failures
            for failure in failures:
                if unknown := failure.case.extra_flags:
                    raise ValueError(f"{unknown[0][:80]!r} is no flag of a case")
        except (OSError, ValueError, RecursionError, CaseError) as error:
            cause = f"the saved failures in {self.file} can't be read ({str(error)[:200]})"
            raise SetupError(f"{cause}; mend the file, or delete it") from None
        return failures


def name_from(root: Path, kernel: str, cwd: Path) -> str:
    file, colon, function = kernel.rpartition(":") if ".py:" in kernel else (kernel, "", "")
    path = absolute(file, cwd)
    return f"{os.path.relpath(path.resolve(), root.resolve())}{colon}{function}" if path.is_file() else kernel
