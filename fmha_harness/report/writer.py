"""Writes the JSON Lines report, a whole line at a time, so that a killed run keeps what it had."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fmha_harness.errors import SetupError

SCHEMA = 1
_OPENING = b'{"schema":'


class ReportWriter:
    def __init__(self, path: Path) -> None:
        """Replaces an earlier report, but no other kind of file."""
        self.path = path
        with self._explained():
            if path.is_file():
                with path.open("rb") as existing:
                    if not _OPENING.startswith(existing.read(len(_OPENING))):
                        raise SetupError(f"{path} exists and is not a report; choose another file name")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)

    def write(self, line_type: str, fields: dict[str, Any]) -> None:
        data = json.dumps({"schema": SCHEMA, "type": line_type, **fields}).encode() + b"\n"
        with self._explained():
            while data:
                data = data[self._file.write(data) :]

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"the report {self.path} can't be written ({error.strerror}); free space or name another"
            ) from None
