"""Aims cases at what the simulated GPU has not seen a Triton kernel do.

A comparison that has gone only one way, as that of a mask which was never false, gives its constants. While
some line has not run, so do the comparisons in the kernel's file, the Python that launches it included. Each
constant is then tried as each size of a cheap case that came that far. A change that shows something new is
kept, and crossed with the others that did.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, combinations, islice, zip_longest
from pathlib import Path
from random import Random
from typing import NamedTuple

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.axes import Sketch
from fmha_harness.search.cost import cost
from fmha_harness.search.relations import with_each_size
from fmha_harness.search.space import Space
from fmha_harness.search.spreads import BatchKind
from fmha_harness.search.triton import KernelLines

_AXES = ("keys", "queries", "length", "batch", "cached keys", "features", "heads", "group", "head size")
_ROUND = 8
_MOST_COST, _MOST_HEAD_SIZE = 600.0, 1024
_LEAST_IN_SOURCE = 17
"""The tier has every smaller size."""


class _Edit(NamedTuple):
    axis: str
    value: int


class Steering:
    def __init__(
        self, lines: KernelLines, space: Space, sketches: Mapping[FmhaArgs, Sketch], seed: int
    ) -> None:
        """`lines` must be told of each result before this is."""
        self._lines, self._space, self._draw = lines, space, Random(seed)
        self._sketches, self._edits = dict(sketches), dict[FmhaArgs, _Edit]()
        self._seen: set[FmhaArgs] = set()
        self._starts: dict[tuple[str, str], Sketch] = {}
        """For each comparison, the cheapest case that came to it."""
        self._useful: list[tuple[Sketch, _Edit]] = []
        self._progress = 0
        self._queues: defaultdict[object, list[tuple[Sketch, _Edit]]] = defaultdict(list)

    def note(self, case: FmhaArgs, result: Result) -> None:
        self._seen.add(case)
        is_new, self._progress = self._lines.progress > self._progress, self._lines.progress
        if not (sketch := self._sketches.get(case)) or result.outcome is not Outcome.PASSED:
            return
        if is_new and case in self._edits:
            edit = self._edits[case]
            self._queues["crossed"] += chain.from_iterable(((sketch, e), (s, edit)) for s, e in self._useful)
            self._useful.append((sketch, edit))
        for file, seen in result.coverage.items():
            for comparison in filter(None, f"{seen.get('true', '')},{seen.get('false', '')}".split(",")):
                if cost(sketch) < cost(self._starts.setdefault((file, comparison), sketch)):
                    self._starts[file, comparison] = sketch

    def rounds(self, most: int) -> Iterator[list[FmhaArgs]]:
        """Until there have been so many cases, or every constant has been tried."""
        while most > 0 and (cases := list(islice(self._new(self._aimed()), min(_ROUND, most)))):
            most -= len(cases)
            yield cases

    def further(self, count: int) -> list[FmhaArgs]:
        """What is left to try, and then several constants at once. Empty once nothing is left unseen."""
        return list(islice(self._new(chain(self._aimed(), self._at_random(8 * count))), count))

    def _new(self, trials: Iterator[tuple[Sketch, _Edit]]) -> Iterator[FmhaArgs]:
        for start, edit in trials:
            sketch = self._edited(start, edit)
            if cost(sketch) <= _MOST_COST and not self._space.refusal(sketch):
                case = self._space.case(sketch, probe="quick")
                if sketch != start and case not in self._seen and case not in self._sketches:
                    self._sketches[case], self._edits[case] = sketch, edit
                    yield case

    def _targets(self) -> dict[object, tuple[Sketch, list[int]]]:
        targets: dict[object, tuple[Sketch, list[int]]] = {}
        for key in self._lines.one_way():
            if key in self._starts and (constants := [*map(int, key[1].split()[2:])]):
                targets[key] = self._starts[key], _telling_values(constants)
        for file in self._lines.with_unrun_lines() if self._starts else ():
            values = [value + more for more in (0, 1) for value in _compared_in(file)]
            targets[file] = min(self._starts.values(), key=cost), values
        return targets

    def _aimed(self) -> Iterator[tuple[Sketch, _Edit]]:
        """In turn for each target that is left."""
        targets = self._targets()
        for key in targets.keys() - self._queues.keys():
            start, values = targets[key]
            self._queues[key] = [(start, _Edit(axis, value)) for axis in _AXES for value in values]
        queues = [self._queues[key] for key in ("crossed", *targets)] if targets else []
        turns = zip_longest(*(_draining(queue) for queue in queues[1:]))
        return chain(
            _draining(queues[0]) if queues else (), (trial for turn in turns for trial in turn if trial)
        )

    def _at_random(self, count: int) -> Iterator[tuple[Sketch, _Edit]]:
        draw, targets = self._draw, list(self._targets().values())
        values = [value for _, some in targets for value in some]
        starts = [*(start for start, _ in targets), *(sketch for sketch, _ in self._useful)]
        for _ in range(count if values else 0):
            start = draw.choice(starts) if draw.random() < 0.5 else draw.choice(list(self._sketches.values()))
            first, second = (_Edit(draw.choice(_AXES), draw.choice(values)) for _ in range(2))
            yield self._edited(start, first) if draw.random() < 0.5 else start, second

    def _edited(self, sketch: Sketch, edit: _Edit) -> Sketch:
        axis, value = edit
        kv_heads, queries, keys = sketch["heads"][1], sketch["queries"], sketch["keys"]
        if axis == "features":
            names = self._draw.sample(list(self._space.settings), len(self._space.settings))
            return next(
                (s for name in names for s in with_each_size(self._space, sketch, name, value)), sketch
            )
        changes: dict[str, Sketch] = {
            "keys": {"keys": value} | ({"queries": 1} if queries == keys else {}),
            "queries": {"queries": value, "keys": keys if queries > keys else max(keys, value + 1)},
            "length": {"queries": value, "keys": value},
            "cached keys": {"keys": queries + value},
            "batch": {"batch": value},
            "heads": {"heads": (value, value)},
            "group": {"heads": (value * kv_heads, kv_heads)},
            "head size": {"dims": (value, value)} if value <= _MOST_HEAD_SIZE else {},
        }
        return sketch | changes[axis] | {"spread": BatchKind.EVEN}


def _draining(queue: list[tuple[Sketch, _Edit]]) -> Iterator[tuple[Sketch, _Edit]]:
    while queue:
        yield queue.pop(0)


def _telling_values(constants: list[int]) -> list[int]:
    """A second constant may be a tile that the size is divided by, or a modulus."""
    values = [value + more for value in constants[:2] for more in (0, 1)]
    for one, other in combinations(constants, 2):
        values += [one * other + 1, one * other, one + other]
    return list(dict.fromkeys(values))


def _compared_in(file: str) -> list[int]:
    """The integers in its comparisons, named ones too. The roundest, which the tier has, come last."""
    found = set()
    with suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(Path(file).read_bytes())
        named = {
            ast.unparse(target): node.value
            for node in tree.body
            if isinstance(node, ast.Assign)
            for target in node.targets
        }
        for part in (
            part for node in ast.walk(tree) if isinstance(node, ast.Compare) for part in ast.walk(node)
        ):
            part = named.get(part.id, part) if isinstance(part, ast.Name) else part
            if isinstance(part, ast.Constant) and type(part.value) is int and part.value >= _LEAST_IN_SOURCE:
                found.add(part.value)
    return sorted(found, key=lambda value: (value & -value, value))
