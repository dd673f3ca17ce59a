"""Reads a report, one line at a time. Every command that takes a report reads it through here."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fmha_harness.errors import SetupError
from fmha_harness.results.finding import Finding
from fmha_harness.results.result import Result
from fmha_harness.results.shards import ShardRecord
from fmha_harness.results.writer import OPENING, SCHEMA

_LONGEST_LINE = 16 << 20
_Record = TypeVar("_Record")


class EmptyReportError(SetupError):
    """The file is missing, or its run was killed before it wrote one whole line."""


class ReportReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.notices: list[str] = []
        """What the user should be told. Filled as the lines are read."""
        self._number = 0

    def lines(self) -> Iterator[dict[str, Any]]:
        """Lines of every type, known or not. A torn last line is dropped with a notice."""
        self.notices, whole = [], 0
        for data in self._raw_lines():
            try:
                line = json.loads(data)
            except (ValueError, RecursionError):
                if data.endswith(b"\n") or not (whole or OPENING.startswith(data[: len(OPENING)])):
                    raise self._refusal(whole) from None
                self.notices.append(f"{self.path}: line {self._number} was cut short, and is dropped")
                break
            if not (isinstance(line, dict) and type(line.get("schema")) is int):
                raise self._refusal(whole)
            if line["schema"] > SCHEMA:
                raise self.error(f"schema {line['schema']} is from a newer release; upgrade fmha-harness")
            if line["schema"] < 1 or not isinstance(line.get("type"), str):
                raise self._refusal(whole)
            whole += 1
            yield line
        if not whole:
            raise EmptyReportError(
                f"{self.path} is empty: its run ended before it wrote a line; run it again"
            )

    def results(self) -> Iterator[Result]:
        return (self.result(line) for line in self.lines() if line["type"] == "case")

    def result(self, line: dict[str, Any]) -> Result:
        """The result in the line that was read last."""
        return self._typed(Result.from_file, line)

    def shard(self, line: dict[str, Any]) -> ShardRecord:
        return self._typed(lambda fields: msgspec.convert(fields, ShardRecord), line)

    def finding(self, line: dict[str, Any]) -> Finding:
        return self._typed(lambda fields: msgspec.convert(fields, Finding), line)

    def _typed(self, convert: Callable[[Any], _Record], line: dict[str, Any]) -> _Record:
        try:
            return convert(line)
        except (ValueError, msgspec.ValidationError) as reason:
            raise self.error(f"{str(reason)[:200]}; the line is damaged, so run its cases again") from None

    def error(self, message: str) -> SetupError:
        return SetupError(f"{self.path}:{self._number}: {message}")

    def _refusal(self, whole: int) -> SetupError:
        if whole:
            return self.error("this line is damaged; remove it, or run the cases again")
        return SetupError(f"{self.path} is not a report; name a file that --fmha-report or --report wrote")

    def _raw_lines(self) -> Iterator[bytes]:
        self._number = 0
        try:
            with self.path.open("rb") as file:
                while data := file.readline(_LONGEST_LINE + 1):
                    self._number += 1
                    if len(data) > _LONGEST_LINE:
                        raise self.error("this line is above 16 MiB, so the file is not a report")
                    if data.strip():
                        yield data
        except OSError as error:
            kind = EmptyReportError if isinstance(error, FileNotFoundError) else SetupError
            raise kind(f"the report {self.path} can't be read ({error.strerror}); check its name") from None
