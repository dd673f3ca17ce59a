"""Splits tests into shards. The split depends on nothing but their names and costs."""

from __future__ import annotations

import hashlib
import heapq
import re
from argparse import ArgumentTypeError
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

MOST_SHARDS = 10_000


class Shard(NamedTuple):
    number: int
    """From 1."""
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"


class ShardRecord(msgspec.Struct, frozen=True):
    """The `shard` line of a report."""

    number: int
    of: int
    split: str
    tests: tuple[str, ...]

    def __post_init__(self) -> None:
        if not 1 <= self.number <= self.of <= MOST_SHARDS:
            raise ValueError(f"there is no shard {self.number}/{self.of}")


class Job(NamedTuple):
    test: str
    work: str
    """Tests with the same work go to one shard, which launches it once."""
    cost: int


def read_shard(text: str) -> Shard:
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]) <= MOST_SHARDS:
        raise ArgumentTypeError(
            f"{text[:80]!r} is not I/N with I from 1 to N, and N at most {MOST_SHARDS}, such as 1/4"
        )
    return Shard(int(found[1]), int(found[2]))


def missing_shards(given: Iterable[ShardRecord]) -> list[str]:
    """Those that it would take to complete each split that is begun, such as `2/8`."""
    numbers: defaultdict[tuple[int, str], set[int]] = defaultdict(set)
    for shard in given:
        numbers[shard.of, shard.split].add(shard.number)
    return [f"{n}/{of}" for (of, _), have in numbers.items() for n in range(1, of + 1) if n not in have]


def assign(jobs: Iterable[Job], count: int) -> dict[str, int]:
    """Each test's shard. The dearest work goes first, to the shard that has least so far."""
    tests: defaultdict[str, list[str]] = defaultdict(list)
    costs: dict[str, int] = {}
    for job in jobs:
        tests[job.work].append(job.test)
        costs[job.work] = max(job.cost, costs.get(job.work, 0))
    loads = [(0, number) for number in range(1, count + 1)]
    shards: dict[str, int] = {}
    # Neighbours in a sweep differ by one flag, and in name order they would alternate with the shards.
    for work in sorted(costs, key=lambda work: (-costs[work], _digest(work))):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + costs[work], number))
        shards |= dict.fromkeys(tests[work], number)
    return shards


def split_digest(shards: Mapping[str, int]) -> str:
    """Equal in the reports of shards that belong together."""
    return _digest(ascii(sorted(shards.items())))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]
