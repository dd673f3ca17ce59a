"""Reads the TOML files that people edit, and finds the line that an error is about."""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import tomli

from fmha_harness.errors import SetupError

LARGEST = 1 << 20
_LONGEST_STATEMENT = 200
"""In lines. Bounds the search for a line; a longer statement only makes the answer less exact."""

_Value = TypeVar("_Value")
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

    def typed(self, place: Place, kind: type[_Value], fix: str) -> _Value:
        """The value at a place, as a typed record. An error has the line of the field that is wrong."""
        try:
            return msgspec.convert(_at(place, self.data), kind)
        except LookupError:
            cause = "it is missing"
        except msgspec.ValidationError as error:
            cause, _, within = str(error).partition(" - at `$")
            place = (*place, *re.findall(r"^\.(\w+)", within))
        raise self.error(place, f"{'.'.join(map(str, place))[:200] or 'the file'}: {cause[:200]}; {fix}")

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
                _at(place, tomli.loads("\n".join(self._lines[:end])))
            except tomli.TOMLDecodeError:
                continue  # the cut is inside a statement of several lines
            except (LookupError, TypeError):
                return False
            break
        return True


def _at(place: Place, data: Any) -> Any:
    return reduce(getitem, place, data)


def _decode(path: Path, kind: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise SetupError(f"the {kind} {path} can't be read ({error.strerror}); check its name") from None
    if len(data) > LARGEST:
        raise SetupError(f"{path} is above 1 MiB, the limit for a {kind}; check its name, or shorten it")
    try:
        return data.decode(json.detect_encoding(data))  # by the BOM: PowerShell's `>` writes UTF-16
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None
