"""Writes the JSON Lines report, a whole line at a time, so that a killed run keeps what it had."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fmha_harness.errors import SetupError
from fmha_harness.replacing import replace_file

SCHEMA = 1
OPENING = b'{"schema":'

ReportLine = tuple[str, dict[str, Any]]
"""A line's type and its other fields."""


class ReportWriter:
    def __init__(self, path: Path, first_lines: Iterable[ReportLine] = ()) -> None:
        """Replaces an earlier report, but no other kind of file, and only once `first_lines` are safe."""
        self.path = path
        self._failure: SetupError | None = None
        with self._explained():
            if path.is_file():
                with path.open("rb") as existing:
                    if not OPENING.startswith(existing.read(len(OPENING))):
                        raise SetupError(f"{path} exists and is not a report; choose another file name")
            stream = path.exists() and not path.is_file()  # a pipe's reader would not wait for a second open
            if not stream:
                replace_file(path, (_encode(*line) for line in first_lines))
            self._file = path.open("ab", buffering=0)
        for line in first_lines if stream else ():
            self.write(*line)

    def write(self, line_type: str, fields: dict[str, Any]) -> None:
        if self._failure:  # were space freed, later lines would hide the gap
            raise self._failure
        data, written = _encode(line_type, fields), 0
        with self._explained():
            try:
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                with suppress(OSError):
                    os.ftruncate(self._file.fileno(), self._file.tell() - written)
                raise

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = SetupError(
                f"the report {self.path} can't be written ({error.strerror}); free space or name another"
            )
            raise self._failure from None


def _encode(line_type: str, fields: dict[str, Any]) -> bytes:
    return json.dumps({"schema": SCHEMA, "type": line_type, **fields}).encode() + b"\n"
