"""Joins the reports of a run's shards, once it is sure that none of them, and no case, is missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fmha_harness.errors import SetupError
from fmha_harness.results.reader import ReportReader
from fmha_harness.results.result import Result
from fmha_harness.results.shards import MOST_SHARDS
from fmha_harness.results.tally import Tally
from fmha_harness.results.writer import ReportLine
from fmha_harness.running.resume import CARRIED

_MUST_AGREE = ("kernel", "gates", "rules_device", "dry_run", "disable_rules", "wrap")
_PER_PART = ("run", "shard", "summary", CARRIED)
_NAMED = 3


class _Part:
    def __init__(self, path: Path, merge: Merge) -> None:
        self.path = path
        self.reader = reader = ReportReader(path)
        self.run: dict[str, Any] = {}
        self.shard: dict[str, Any] = {}
        self.summary: dict[str, Any] = {}
        self.tests: set[str] = set()
        self.outcomes: Counter[str] = Counter()
        for line in reader.lines():
            if line["type"] == "case":
                result = reader.result(line)
                merge.add(result)
                self.outcomes[result.outcome.value] += 1
                self.tests.add(result.test or result.id)
            elif line["type"] == "test":
                self.tests.add(str(line.get("test")))
                merge.failed_tests += [str(line.get("test"))] * (line.get("status") == "failed")
            elif line["type"] == "shard":
                self.shard = _checked_shard(line, reader)
            elif line["type"] == "summary":
                self.summary = line
            elif line["type"] == "run":
                if self.run:
                    raise reader.error("a second run starts here; merge the files without joining them first")
                self.run = line

    def require_whole(self) -> None:
        again = f"run it again with --fmha-resume={self.path}"
        if missing := [test for test in self.shard.get("tests", ()) if test not in self.tests]:
            raise SetupError(
                f"{self.path} lacks {len(missing)} of its shard's tests ({_some(missing)}); {again}"
            )
        if self.summary.get("complete") is not True:
            raise SetupError(f"{self.path} is from a run that did not finish; {again}")
        if self.summary.get("outcomes") != self.outcomes:
            raise SetupError(f"the cases in {self.path} are not those that its summary counts; {again}")


class Merge:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises SetupError unless the reports make one whole run."""
        self.tally = Tally()
        self.failures: list[tuple[str, str]] = []
        """The test and the outcome of each failed case."""
        self.failed_tests: list[str] = []
        """Those that failed though none of their cases did."""
        self._parts = [_Part(path, self) for path in paths]
        self._require_one_run()
        for part in self._parts:
            part.require_whole()
        self.dry_run = bool(self._parts[0].run.get("dry_run"))
        self.notices = [notice for part in self._parts for notice in part.reader.notices]

    def add(self, result: Result) -> None:
        self.tally.add(result)
        if result.outcome.fails:
            self.failures.append((result.test or result.id, result.outcome.value))

    def lines(self) -> Iterator[ReportLine]:
        """The files are read again, since a fleet's reports need not fit in memory."""
        yield "run", self._parts[0].run | {"merged": len(self._parts)}
        for part in sorted(self._parts, key=lambda part: part.shard.get("number", 0)):
            yield from ((line["type"], line) for line in part.reader.lines() if line["type"] not in _PER_PART)
        yield "summary", {**self.tally.to_json(), "complete": True}

    def _require_one_run(self) -> None:
        first = self._parts[0]
        for part in self._parts:
            for name in _MUST_AGREE:
                if part.run.get(name) != first.run.get(name):
                    raise SetupError(
                        f"{name} is {first.run.get(name)!r} in {first.path}, but {part.run.get(name)!r} in "
                        f"{part.path}; merge only the parts of one run"
                    )
        if any(part.shard for part in self._parts):
            self._require_every_shard()
        owners: dict[str, _Part] = {}
        for part in self._parts:
            for test in part.tests:
                if owners.setdefault(test, part) is not part:
                    raise SetupError(f"both {owners[test].path} and {part.path} hold {test}; leave one out")

    def _require_every_shard(self) -> None:
        first = next(part for part in self._parts if part.shard)
        count, owners = first.shard["of"], dict[int, _Part]()
        for part in self._parts:
            if not part.shard:
                part.require_whole()  # it may have been killed while it collected
                raise SetupError(f"{first.path} is a shard, but {part.path} is not; leave one out")
            if (part.shard["of"], part.shard["split"]) != (count, first.shard["split"]):
                raise SetupError(
                    f"{first.path} and {part.path} split the tests differently; "
                    "run every shard with the same N, tests, rules and GPU models"
                )
            if (other := owners.setdefault(part.shard["number"], part)) is not part:
                number = f"{part.shard['number']}/{count}"
                raise SetupError(f"both {other.path} and {part.path} are shard {number}; leave one out")
        if missing := [f"{number}/{count}" for number in range(1, count + 1) if number not in owners]:
            raise SetupError(f"no report is given for shard {_some(missing)}; run it, or add its report")


def _checked_shard(line: dict[str, Any], reader: ReportReader) -> dict[str, Any]:
    number, count, tests = line.get("number"), line.get("of"), line.get("tests")
    numbered = isinstance(number, int) and isinstance(count, int) and 1 <= number <= count <= MOST_SHARDS
    listed = isinstance(tests, list) and all(isinstance(test, str) for test in tests)
    if not (numbered and listed and "split" in line):
        raise reader.error("the shard's description is damaged; run that shard again")
    return line


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
