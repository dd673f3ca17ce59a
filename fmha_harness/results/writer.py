"""Writes the JSON Lines report, a whole line at a time, so that a killed run keeps what it had."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fmha_harness.errors import SetupError
from fmha_harness.replacing import replace_file

SCHEMA = 1
OPENING = b'{"schema":'
CARRIED = "earlier"
"""The type of a line that keeps a pass from the report that this one replaced."""

ReportLine = tuple[str, dict[str, Any]]
"""A line's type and its other fields."""


class ReportWriter:
    def __init__(self, path: Path) -> None:
        """Claims the file against other runs. An earlier report stays as it is until `begin`."""
        self.path = path
        self.holds_report = False
        self._failure: SetupError | None = None
        self._open = ExitStack()
        with self._explained():
            if path.is_file():
                with path.open("rb") as existing:
                    opening = existing.read(len(OPENING))
                if not OPENING.startswith(opening):
                    raise SetupError(f"{path} exists and is not a report; choose another file name")
                self.holds_report = bool(opening)
            Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
            self._file = self._claim()

    def __enter__(self) -> ReportWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, first_lines: Iterable[ReportLine]) -> None:
        """Replaces an earlier report, but only once `first_lines` are safe."""
        if not self.path.is_file():  # a pipe's reader would not wait for a second open
            for line in first_lines:
                self.write(*line)
            return
        with self._explained():
            replace_file(self.path, (_encode(*line) for line in first_lines))
            self._file = self._claim()  # the old one stays locked, for a run that has just opened it

    def write(self, line_type: str, fields: dict[str, Any]) -> None:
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
        self._open.close()

    def _claim(self) -> BinaryIO:
        """The lock is on the report itself, so it holds under any name, and ends with its process."""
        file = self._open.enter_context(self.path.open("ab", buffering=0))
        try:
            if self.path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            self._failure = SetupError(
                f"another run is writing the report {self.path}; wait for it, or name another file"
            )
            raise self._failure from None
        except OSError:
            pass  # some cluster file systems have no locks
        return file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        if self._failure:  # were space freed, later lines would hide the gap
            raise self._failure
        try:
            yield
        except OSError as error:
            self._failure = SetupError(
                f"the report {self.path} can't be written ({error.strerror}); free space or name another"
            )
            raise self._failure from None


def _encode(line_type: str, fields: dict[str, Any]) -> bytes:
    # msgspec's JSON has no NaN or Infinity, which schema 1 allows in `metrics`.
    return json.dumps({"schema": SCHEMA, "type": line_type, **fields}).encode() + b"\n"
