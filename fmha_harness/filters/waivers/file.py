"""Reads a waiver file. Whatever it does not understand is an error with a line number."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from pathlib import Path
from typing import Any, NamedTuple

from fmha_harness.errors import HarnessError, suggest
from fmha_harness.filters.verdicts import Skip, Verdict, XFail
from fmha_harness.filters.waivers.conditions import FIELDS, Term, read_term
from fmha_harness.filters.waivers.waiver import Waiver
from fmha_harness.tomlfile import Place, TomlFile

VERSION = 1
_REQUIRED = ("when", "action", "reason", "link", "expires")
_XFAIL_ONLY = ("outcome", "match")
_SYNONYMS = {"device": "gpu", "dtype": "precision", "d": "head_dim", "s": "seq_len", "expiry": "expires"}


class _Entry(NamedTuple):
    place: Place
    value: Any


def read_waivers(path: Path) -> list[Waiver]:
    file = TomlFile(path, "waiver file")
    for key, value in file.data.items():
        if key.lower() == "version":  # first: a newer file may hold keys that we would call misspelt
            file.require_version((key,), value, VERSION)
    listed = _table(file, _Entry((), file.data), ["version", "waiver"]).get("waiver", _Entry((), []))
    if listed.place:
        file.typed(listed.place, list, "each waiver starts with [[waiver]], in double brackets")
    waivers: dict[str, Waiver] = {}
    for index, value in enumerate(listed.value):
        waiver = _read_waiver(file, _Entry((*listed.place, index), value))
        if waivers.setdefault(waiver.name, waiver) is not waiver:
            message = f"an earlier waiver is also called {waiver.name}; give this one a `name` of its own"
            raise file.error((*listed.place, index), message)
    return list(waivers.values())


def _read_waiver(file: TomlFile, entry: _Entry) -> Waiver:
    fields = _table(file, entry, [*_REQUIRED, "name", *_XFAIL_ONLY])
    if missing := [name for name in _REQUIRED if name not in fields]:
        raise file.error(entry.place, f"this waiver has no {' and no '.join(missing)}; add what is missing")
    terms = sorted(_read_terms(file, fields["when"]), key=lambda term: FIELDS.index(term.field))
    if not terms:
        raise file.error(fields["when"].place, '`when` is empty; to waive every case, write kernel = "*"')
    name = _text(file, fields["name"]) if "name" in fields else f"waiver({' '.join(map(str, terms))})"
    verdict, expires = _read_verdict(file, fields), _read_date(file, fields["expires"])
    return Waiver(name, terms, verdict, expires, lambda: f"{file.path}:{file.line(entry.place)}")


def _read_terms(file: TomlFile, when: _Entry) -> Iterable[Term]:
    for field, (place, value) in _table(file, when, FIELDS).items():
        try:
            yield read_term(field, value, file.path.parent)
        except ValueError as reason:
            raise file.error(place, str(reason)) from None


def _read_verdict(file: TomlFile, fields: dict[str, _Entry]) -> Verdict:
    reason = f"{_text(file, fields['reason'])} ({_text(file, fields['link'])})"
    action = _text(file, fields["action"]).lower()
    if action not in ("skip", "xfail"):
        message = f"the action {action[:80]!r} is not known; {suggest(action, ['skip', 'xfail'])}"
        raise file.error(fields["action"].place, message)
    expected: dict[str, Any] = {}
    for name in filter(fields.__contains__, _XFAIL_ONLY):
        if action == "skip":
            raise file.error(fields[name].place, f'{name} needs action = "xfail"; change one of them')
        text = _text(file, fields[name])
        expected[name] = text.lower() if name == "outcome" else fields[name].value
        try:
            XFail(reason, **expected)
        except HarnessError as error:
            raise file.error(fields[name].place, str(error)) from None
    return Skip(reason) if action == "skip" else XFail(reason, **expected)


def _read_date(file: TomlFile, entry: _Entry) -> date:
    if isinstance(entry.value, date):
        return entry.value.date() if isinstance(entry.value, datetime) else entry.value
    # With the year first there is one reading; 01/02/2030 has two.
    if found := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)([T ]\d\d:.*)?", str(entry.value).strip()):
        with suppress(ValueError):
            return date(int(found[1]), int(found[2]), int(found[3]))
    raise file.error(entry.place, f"expires = {str(entry.value)[:80]!r} is not a date; write YYYY-MM-DD")


def _text(file: TomlFile, entry: _Entry) -> str:
    fix = "write some text, in quotes"
    if not (words := unicodedata.normalize("NFC", file.typed(entry.place, str, fix)).split()):
        raise file.error(entry.place, f"{entry.place[-1]} is empty; {fix}")
    return " ".join(words)


def _table(file: TomlFile, entry: _Entry, known: Sequence[str]) -> dict[str, _Entry]:
    """A table's entries by their names in lower case."""
    fix = 'write a table, such as { gpu = "sm80", head_dim = 256 }'
    fields: dict[str, _Entry] = {}
    for key, value in file.typed(entry.place, dict[str, Any], fix).items():
        name, place = key.strip().lower().replace("-", "_"), (*entry.place, key)
        if name not in known:
            meant = _SYNONYMS[name] if _SYNONYMS.get(name) in known else name
            misplaced = name in FIELDS and "when" in known
            fix = "it belongs in `when`" if misplaced else suggest(meant, known)
            raise file.error(place, f"unknown field {key[:80]!r}; {fix}")
        if name in fields:
            raise file.error(place, f"{name} is given twice; keep one")
        fields[name] = _Entry(place, value)
    return fields
