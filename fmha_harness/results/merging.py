"""Joins the reports of a run's shards, once it is sure that none of them, and no case, is missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fmha_harness.errors import SetupError
from fmha_harness.results.reader import ReportReader
from fmha_harness.results.result import Result
from fmha_harness.results.shards import ShardRecord, missing_shards
from fmha_harness.results.tally import Tally
from fmha_harness.results.writer import CARRIED, ReportLine
from fmha_harness.wording import printable

_MUST_AGREE = ("kernel", "gates", "table", "rules_device", "dry_run", "disable_rules", "wrap")
_PER_PART = ("run", "shard", "summary", CARRIED)
_NAMED = 3


class _Part:
    def __init__(self, path: Path, merge: Merge) -> None:
        self.path = path
        self.reader = reader = ReportReader(path)
        self.run: dict[str, Any] = {}
        self.shard: ShardRecord | None = None
        self.summary: dict[str, Any] = {}
        self.tests: set[str] = set()
        self.uncollected: list[str] = []
        self.builds: dict[str, str] = {}
        """By the kernel's name."""
        self.outcomes: Counter[str] = Counter()
        for line in reader.lines():
            if line["type"] == "case":
                result = reader.result(line)
                merge.add(result)
                self._add(result)
            elif line["type"] == "test":
                self.tests.add(str(line.get("test")))
                merge.failed_tests += [str(line.get("test"))] if line.get("status") == "failed" else []
            elif line["type"] == "shard":
                self.shard = reader.shard(line)
            elif line["type"] == "summary":
                self.summary = line
            elif line["type"] == "run":
                if self.run:
                    raise reader.error("a second run starts here; merge the files without joining them first")
                self.run = line

    def _add(self, result: Result) -> None:
        self.outcomes[result.outcome.value] += 1
        if result.uncollected:
            self.uncollected.append(result.message)
        else:
            self.tests.add(result.test or result.id)
        if result.build and result.executed:
            self.builds.setdefault(result.kernel, result.build)

    def require_whole(self) -> None:
        again = f"run it again with --fmha-resume={self.path}"
        if self.uncollected:
            again = f"{printable(self.uncollected[0][:300])}; mend that, and {again}"
        if self.shard and (missing := [test for test in self.shard.tests if test not in self.tests]):
            raise SetupError(
                f"{self.path} lacks {len(missing)} of its shard's tests ({some(missing)}); {again}"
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
        self._uncollected: set[str] = set()
        self._parts = [_Part(path, self) for path in paths]
        self._require_one_run()
        for part in self._parts:
            part.require_whole()
        self.dry_run = bool(self._parts[0].run.get("dry_run"))
        self.notices = [notice for part in self._parts for notice in part.reader.notices]

    def add(self, result: Result) -> None:
        if result.uncollected:
            if result.id in self._uncollected:  # every shard meets the same file
                return
            self._uncollected.add(result.id)
        self.tally.add(result)
        if result.outcome.fails:
            self.failures.append((result.test or result.id, result.outcome.value))

    def lines(self) -> Iterator[ReportLine]:
        """The files are read again, since a fleet's reports need not fit in memory."""
        yield "run", self._parts[0].run | {"merged": len(self._parts)}
        told: set[str] = set()
        for part in sorted(self._parts, key=lambda part: part.shard.number if part.shard else 0):
            for line in part.reader.lines():
                if line["type"] == "case" and line["id"] in self._uncollected:
                    if line["id"] in told:
                        continue
                    told.add(line["id"])
                if line["type"] not in _PER_PART:
                    yield line["type"], line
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
        self._require_every_shard()
        self._require_one_build()
        owners: dict[str, _Part] = {}
        for part in self._parts:
            for test in part.tests:
                if owners.setdefault(test, part) is not part:
                    raise SetupError(f"both {owners[test].path} and {part.path} hold {test}; leave one out")

    def _require_one_build(self) -> None:
        firsts: dict[str, _Part] = {}
        for part in self._parts:
            for kernel, build in part.builds.items():
                if (first := firsts.setdefault(kernel, part)).builds[kernel] != build:
                    raise SetupError(
                        f"{first.path} and {part.path} tested different builds of {printable(kernel)}, so "
                        "neither build has passed all the cases; run the older part again"
                    )

    def _require_every_shard(self) -> None:
        shards = {part: part.shard for part in self._parts if part.shard}
        if not shards:
            return
        first, owners = next(iter(shards)), dict[int, _Part]()
        for part in self._parts:
            if not (shard := part.shard):
                part.require_whole()  # it may have been killed while it collected
                raise SetupError(f"{first.path} is a shard, but {part.path} is not; leave one out")
            if (shard.of, shard.split) != (shards[first].of, shards[first].split):
                raise SetupError(
                    f"{first.path} and {part.path} split the tests differently; "
                    "run every shard with the same N, tests, rules and GPU models"
                )
            if (other := owners.setdefault(shard.number, part)) is not part:
                number = f"{shard.number}/{shard.of}"
                raise SetupError(f"both {other.path} and {part.path} are shard {number}; leave one out")
        if missing := missing_shards(shards.values()):
            raise SetupError(f"no report is given for shard {some(missing)}; run it, or add its report")


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
