"""Reads a table of fields, and converts values to flags and ids and back."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from fmha_harness.attention.parts import MASK_TYPE, Field, Fields
from fmha_harness.attention.spelling import PassThrough, Spelling
from fmha_harness.errors import CaseError, suggest

VERBOSITY = "-v"
"""Belongs to the launch, not to the case, so parsing drops it."""
_REMEMBERED = 2048


class _FieldRun:
    """A run of fields. A sweep has few combinations of their values, so each is spelt only once."""

    def __init__(self, fields: Sequence[Field], always: Sequence[str] = ()) -> None:
        by_name = {field.name: (at, field) for at, field in enumerate(fields)}
        self._always = [by_name.pop(name) for name in always]
        self._others = list(by_name.values())
        self.tokens = lru_cache(_REMEMBERED)(self._tokens)
        self.flags = lru_cache(_REMEMBERED)(self._flags)

    def _tokens(self, values: Sequence[Any]) -> tuple[str, ...]:
        others = [(at, field) for at, field in self._others if values[at] != field.default]
        return tuple([field.spelling.token(values[at]) for at, field in self._always + others])

    def _flags(self, values: Sequence[Any]) -> tuple[str, ...]:
        others = [(at, field) for at, field in self._others if field.default or values[at] != field.default]
        return tuple(
            [flag for at, field in self._always + others for flag in field.spelling.render(values[at])]
        )


class Table:
    def __init__(self, fields: Sequence[Field], *, always: Sequence[str]) -> None:
        """`always` names the fields that open every id and that every command spells out."""
        self.spellings: dict[str, Spelling] = {field.name: field.spelling for field in fields}
        self.defaults: dict[str, Any] = {field.name: field.default for field in fields}
        self._constrained = [(field.place, field) for field in fields if field.one_of or field.check]
        self._mask_types = {field.name: field.default for field in fields if MASK_TYPE in field.one_of}
        self._passed_through = [field.name for field in fields if isinstance(field.spelling, PassThrough)]
        self._index = {name: index for index, name in enumerate(self.spellings)}
        self._cut = max(self._index[name] for name in always) + 1
        self._head, self._tail = _FieldRun(fields[: self._cut], always), _FieldRun(fields[self._cut :])
        self._read = lru_cache(_REMEMBERED)(self._read_flags)  # rules add the same few to every case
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

    def refuse_conflicts(self, case: Fields) -> None:
        """Combinations that have no meaning. What one kernel can't do is a rule, not a conflict."""
        chosen: dict[str, Field] = {}
        for place, field in self._constrained:
            if not case[place]:
                continue
            for group in field.one_of:
                if (other := chosen.setdefault(group, field)) is not field:
                    first, second = (f"{one.name}={case[one.place]!r}" for one in (other, field))
                    raise CaseError(f"{first} and {second} exclude each other; keep one")
            if field.check and (reason := field.check(case)):
                raise CaseError(reason)

    def render(self, values: Sequence[Any]) -> list[str]:
        return [*self._head.flags(values[: self._cut]), *self._tail.flags(values[self._cut :])]

    def parse(self, flags: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
        """What the flags change in `values`. As in the binary, the last flag for a field, or of a mask,
        wins."""
        changes = self._read(tuple(flags)).copy()
        for name in self._passed_through:
            if name in changes:
                changes[name] = (*values[self._index[name]], *changes[name])
        return changes

    def _read_flags(self, flags: Sequence[str]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        words = self._words(flags)

        def take(name: str, value: Any) -> None:
            if name in self._mask_types:
                changes.update(self._mask_types)
            if name in self._passed_through:
                value = (*changes.get(name, ()), *value)
            changes[name] = value

        for flag in words:
            if flag in self._bare:
                take(*self._bare[flag])
            elif flag in self._valued or flag == VERBOSITY:
                text = next(words, None)
                if text is None:
                    raise CaseError(f"{flag} needs a value")
                if flag != VERBOSITY:
                    name, read = self._valued[flag]
                    try:
                        take(name, read(text))
                    except ValueError as reason:
                        raise CaseError(f"{flag} {reprlib.repr(text)}: {name} {reason}") from None
            else:
                take("extra_flags", [flag])
        return changes

    def _words(self, flags: Sequence[str]) -> Iterator[str]:
        """Rules written for a shell may hold "-epsilon 0.02" in one string."""
        is_value = False
        for flag in flags:
            words = flag.split()
            holds_flags = (
                not is_value and len(words) > 1 and (words[0] in self._valued or words[0] in self._bare)
            )
            yield from words if holds_flags else [flag]
            is_value = not is_value and flag in self._valued

    def identify(self, values: Sequence[Any]) -> str:
        return "-".join(self._head.tokens(values[: self._cut]) + self._tail.tokens(values[self._cut :]))

    def read_id(self, text: str) -> dict[str, Any]:
        return dict(self._read_token(token) for token in text.split("-"))

    def _read_token(self, token: str) -> tuple[str, Any]:
        for name, spelling in self.spellings.items():
            with suppress(ValueError):
                return name, spelling.read_token(token)
        raise CaseError(f"{reprlib.repr(token)} is not a part of an id that can be read back; give the flags")
