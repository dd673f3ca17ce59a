"""Reads the TOML files that people edit, and finds the line that an error is about."""

from __future__ import annotations

import codecs
from bisect import bisect_left
from pathlib import Path
from typing import Any

import tomli

from fmha_harness.errors import SetupError

LARGEST = 1 << 20
_LONGEST_STATEMENT = 200
"""In lines. Bounds the search for a line; a longer statement only makes the answer less exact."""

Place = tuple[str | int, ...]
"""The keys and indices that lead to a value."""


class TomlFile:
    def __init__(self, path: Path, kind: str) -> None:
        self.path = path
        self._lines = _decode(path, kind).replace("\r\n", "\n").replace("\r", "\n").split("\n")
        try:
            self.data = tomli.loads("\n".join(self._lines))
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path} is not valid TOML: {error}; mend that line") from None

    def require_version(self, place: Place, value: object, newest: int) -> None:
        if str(value).strip() in map(str, range(1, newest + 1)):
            return
        if type(value) is int and value > newest:
            raise self.error(place, f"version {value} is from a newer release; upgrade fmha-harness")
        raise self.error(place, f"the version must be {newest}")

    def error(self, place: Place, message: str) -> SetupError:
        return SetupError(f"{self.path}:{self.line(place)}: {message}")

    def line(self, place: Place) -> int:
        """The parser keeps no positions, so this is the shortest start of the file that holds the value."""
        counts = range(1, len(self._lines) + 1)
        return min(bisect_left(counts, True, key=lambda count: self._holds(count, place)) + 1, len(counts))

    def _holds(self, count: int, place: Place) -> bool:
        for end in range(count, count + _LONGEST_STATEMENT):
            try:
                value: Any = tomli.loads("\n".join(self._lines[:end]))
                for key in place:
                    value = value[key]
            except tomli.TOMLDecodeError:
                continue  # the cut is inside a statement of several lines
            except (LookupError, TypeError):
                return False
            break
        return True


def _decode(path: Path, kind: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise SetupError(f"the {kind} {path} can't be read ({error.strerror}); check its name") from None
    if len(data) > LARGEST:
        raise SetupError(f"{path} is above 1 MiB, the limit for a {kind}; check its name, or shorten it")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's `>` writes
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
