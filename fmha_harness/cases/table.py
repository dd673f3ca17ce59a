"""Reads a table of fields, and converts values to flags and ids and back."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, get_type_hints

from fmha_harness.attention.spelling import Spelling
from fmha_harness.errors import CaseError, suggest

VERBOSITY = "-v"
"""Belongs to the launch, not to the case, so parsing drops it."""


class Table:
    def __init__(self, fields: Any, *, always: Sequence[str]) -> None:
        """`always` names the fields that open every id and that every command spells out."""
        hints = get_type_hints(fields, include_extras=True)
        self.spellings: dict[str, Spelling] = {name: hints[name].__metadata__[0] for name in fields._fields}
        self.defaults: dict[str, Any] = dict(fields._field_defaults)
        self._index = {name: index for index, name in enumerate(self.spellings)}
        self._always = [(self._index[name], self.spellings[name]) for name in always]
        self._others = [
            (self._index[name], spelling, self.defaults[name])
            for name, spelling in self.spellings.items()
            if name not in always
        ]
        self._bare = {
            flag: (name, value)
            for name, spelling in self.spellings.items()
            for flag, value in spelling.bare_flags().items()
        }
        self._valued = {
            flag: (name, read)
            for name, spelling in self.spellings.items()
            for flag, read in spelling.valued_flags().items()
        }
        self.flags = sorted({*self._bare, *self._valued})

    def changed(self, values: Sequence[Any], changes: dict[str, Any]) -> list[Any]:
        """`values` with the changes made, each of them checked."""
        result = list(values)
        for name, value in changes.items():
            if name not in self._index:
                raise CaseError(f"a case has no field {name!r}; {suggest(name, self._index)}")
            if value is not None or self.defaults[name] is not None:
                try:
                    value = self.spellings[name].check(value)
                except ValueError as reason:
                    raise CaseError(f"{name}={reprlib.repr(value)} {reason}") from None
            result[self._index[name]] = value
        for flag in changes.get("extra_flags", ()):
            if flag in self._bare or flag in self._valued or flag == VERBOSITY:
                raise CaseError(f"extra_flags holds {flag}, which we know; use case.with_flags([...])")
        return result

    def render(self, values: Sequence[Any]) -> list[str]:
        flags: list[str] = []
        for index, spelling in self._always:
            flags += spelling.render(values[index])
        for index, spelling, _ in self._others:
            value = values[index]
            if value is not None and value is not False:
                flags += spelling.render(value)
        return flags

    def parse(self, flags: Sequence[str]) -> dict[str, Any]:
        """The fields that the flags set. As in the binary, the last flag for a field wins."""
        changes: dict[str, Any] = {}
        words = self._words(flags)
        for flag in words:
            if flag in self._bare:
                name, value = self._bare[flag]
                changes[name] = value
            elif flag in self._valued or flag == VERBOSITY:
                text = next(words, None)
                if text is None:
                    raise CaseError(f"{flag} needs a value")
                if flag != VERBOSITY:
                    name, read = self._valued[flag]
                    try:
                        changes[name] = read(text)
                    except ValueError as reason:
                        raise CaseError(f"{flag} {reprlib.repr(text)}: {name} {reason}") from None
            else:
                changes.setdefault("extra_flags", []).append(flag)
        return changes

    def _words(self, flags: Sequence[str]) -> Iterator[str]:
        """Rules written for a shell may hold "-epsilon 0.02" in one string."""
        for flag in flags:
            words = flag.split()
            if len(words) > 1 and (words[0] in self._valued or words[0] in self._bare):
                yield from words
            else:
                yield flag

    def identify(self, values: Sequence[Any]) -> str:
        tokens = [spelling.token(values[index]) for index, spelling in self._always]
        tokens += [
            spelling.token(values[index])
            for index, spelling, default in self._others
            if values[index] is not default and values[index] != default
        ]
        return "-".join(tokens)

    def read_id(self, text: str) -> dict[str, Any]:
        return dict(self._read_token(token) for token in text.split("-"))

    def _read_token(self, token: str) -> tuple[str, Any]:
        for name, spelling in self.spellings.items():
            with suppress(ValueError):
                return name, spelling.read_token(token)
        raise CaseError(f"{reprlib.repr(token)} is not a part of an id that can be read back; give the flags")
