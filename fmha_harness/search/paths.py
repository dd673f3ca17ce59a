"""Finds the sizes at which a kernel takes another path, and tries both sides of each with every feature.

It starts from cases on the rarest paths, and moves one size at a time. It compares odd lengths, so that a
special case for whole tiles is not taken for a threshold. An interval whose two sides take the same path is
left to the draws.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import switched_on
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result
from fmha_harness.search.axes import Setting, Sketch
from fmha_harness.search.cost import cost, whole_cost
from fmha_harness.search.drawing import Drawer
from fmha_harness.wording import counted

_MOST_STEPS = 64
"""Of one scan. A kernel that is built anew for each length has no end of thresholds."""
_OVERRUN = 2.5
"""No scan starts once the budget is spent, but one under way may go on to this multiple of it."""
_LINE_COST = 20.0
_SHOWN, _NAMED = 8, 3


def _with_fewer_keys(divisor: int, case: FmhaArgs) -> Setting:
    """Lengths keep their remainders, on which a path may depend."""
    keys = max(case.seq_len // divisor // 128 * 128 + case.seq_len % 128, 1)
    queries = query_length(case)
    sizes = {"seq_len": keys, "min_seq_len": keys, "seq_len_q": None if queries == case.seq_len else queries}
    return sizes | {"q_lens": None, "kv_lens": None}


def _with_gentler_features(claims: Claims, case: FmhaArgs) -> Setting:
    """A small softcap gives every key a weight, which leaves a 16-bit sum no way to be exact."""
    curved = (feature for feature in switched_on(case) if feature.overrides("curvature"))
    settings = (setting for feature in curved for setting in feature.choices(claims, False)[-1:])
    return {"probe": "quick"} | {name: value for setting in settings for name, value in setting.items()}


class _Line(NamedTuple):
    """One size of a sketch, with the rest held still."""

    name: str
    ladder: Sequence[int]
    at: Callable[[int], Sketch]
    value: int
    """The sketch's own."""
    whole: bool = False
    """Whether sizes between the ladder's are worth trying."""


class Paths:
    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._taken: dict[FmhaArgs, str | None] = {}
        self._passed: set[str] = set()
        self._not_passed: dict[str, tuple[FmhaArgs, Outcome]] = {}
        """For each path, a case on it that did not pass; an unverified one, if there is any."""
        self._thresholds: dict[str, set[tuple[int, int]]] = {}
        self._spent = 0.0

    def note(self, case: FmhaArgs, result: Result) -> None:
        self._taken[case] = result.path
        if result.path and result.outcome is Outcome.PASSED:
            self._passed.add(result.path)
        elif result.path and result.outcome is Outcome.UNVERIFIED and not result.had_nothing_to_compare:
            self._not_passed[result.path] = case, result.outcome
        elif result.path and result.outcome is not Outcome.UNVERIFIED:
            self._not_passed.setdefault(result.path, (case, result.outcome))

    def unverified(self) -> list[str]:
        cases = self._unverified_cases()
        named = [f"the dispatch path of {case.id}" for case in cases[:_NAMED]]
        return [*named, counted(len(cases) - _NAMED, "more path")] if len(cases) > _NAMED else named

    def retries(self) -> Iterator[list[FmhaArgs]]:
        """For the paths with only unverified cases, like cases that are easier to judge."""
        shorter = (partial(_with_fewer_keys, divisor) for divisor in (2, 4, 8))
        for easier in (partial(_with_gentler_features, self._claims), *shorter):
            cases = (case._replace(**easier(case)) for case in self._unverified_cases())
            if new := [case for case in dict.fromkeys(cases) if case not in self._taken]:
                yield new

    def _unverified_cases(self) -> list[FmhaArgs]:
        return [case for case, outcome in self._without_pass() if outcome is Outcome.UNVERIFIED]

    def _without_pass(self) -> list[tuple[FmhaArgs, Outcome]]:
        return [example for path, example in self._not_passed.items() if path not in self._passed]

    def lines(self, *, with_count: bool) -> list[str]:
        found = set(self._taken.values()) - {None}
        if not found:
            return []
        count = f" {counted(len(found), 'path')} found, {len(self._passed)} with a passed case"
        lines = [f"  dispatch:{count if with_count else ''}"]
        lines += [
            f"    none passed on the path of {case.id} ({outcome})"
            for case, outcome in self._without_pass()[:_NAMED]
        ]
        for name, edges in self._thresholds.items():
            shown = [f"{low}|{high}" for low, high in sorted(edges)]
            lines.append(
                f"    it changes at {name} {', '.join(shown[:_SHOWN])}"
                + (", ..." if len(shown) > _SHOWN else "")
            )
        return lines if with_count or len(lines) > 1 else []

    def rounds(
        self, drawer: Drawer, sketches: Mapping[FmhaArgs, Sketch], budget: float
    ) -> Iterator[list[FmhaArgs]]:
        """Scans from cases on the rarest paths. Each round takes every scan one step further."""
        paths = {case: path for case in sketches if (path := self._taken.get(case))}
        counts = Counter(paths.values())
        if len(counts) < 2:
            return
        starts = [case for case in paths if cost(sketches[case]) < 2 * _LINE_COST and not case.dropout_p]
        starts.sort(key=lambda case: counts[paths[case]])
        bases = cycle(sketches[case] | {"spread": 0, "page": case.tokens_per_block or 0} for case in starts)
        self._spent = 0.0
        for _ in starts:
            lines = {line.name: line for _ in range(4) for line in _lines(drawer, next(bases))}
            scans = [self._scan(drawer, line, budget) for line in lines.values()]
            while cases := [case for scan in scans for case in next(scan, ())]:
                yield list(dict.fromkeys(cases))
            if self._spent > budget:
                return

    def _scan(self, drawer: Drawer, line: _Line, budget: float) -> Iterator[list[FmhaArgs]]:
        space, edges = drawer.space, self._thresholds.get(line.name, set())
        most = max(_LINE_COST, cost(line.at(line.value)))
        low = max((high for _, high in edges if high <= line.value), default=0)
        high = min((low for low, _ in edges if low >= line.value), default=line.ladder[-1])
        ladder = [value for value in line.ladder if low <= value <= high and cost(line.at(value)) <= most]
        # Odd sizes have no tile's special case, so that a change between two of them is a threshold.
        odd = [value for value in ladder if value % 2 and line.whole] or ladder
        gaps = [(odd[0], odd[-1])] if odd else []
        found = []
        for _ in range(_MOST_STEPS):
            if not gaps or self._spent > _OVERRUN * budget:
                break
            low, high = gaps.pop()
            ends = yield from self._try(drawer, [line.at(low), line.at(high)])
            if None in ends or ends[0] == ends[1]:
                continue
            middles = (size for size in _middles(low, high, line) if not space.refusal(line.at(size)))
            if middle := next(middles, None):
                gaps += [(low, middle), (middle, high)]
            else:
                found.append((low, high))
        for edge in found:
            self._thresholds.setdefault(line.name, set()).add(edge)
            sides = [line.at(size) for size in edge]
            if self._spent > (_OVERRUN + 1) * budget:
                continue
            yield from self._try(
                drawer, [side | change for change in drawer.crossings(sides[1]) for side in sides]
            )

    def _try(
        self, drawer: Drawer, sketches: list[Sketch]
    ) -> Generator[list[FmhaArgs], None, list[str | None]]:
        """Gives the path of each. It is None for one that was refused, or that crashed."""
        space = drawer.space
        cases = [None if space.refusal(sketch) else space.case(sketch, probe="quick") for sketch in sketches]
        new = {case: s for case, s in zip(cases, sketches, strict=True) if case and case not in self._taken}
        self._spent += sum(map(whole_cost, new.values())) or 1
        if new:
            yield list(new)
        return [self._taken.get(case) if case else None for case in cases]


def _lines(drawer: Drawer, base: Sketch) -> Iterator[_Line]:
    values, queries, keys = drawer.space.values, base["queries"], base["keys"]
    (heads, kv_heads), (d, dv) = base["heads"], base["dims"]

    def along(axis: str, keep: Callable[[int], bool]) -> _Line:
        ladder = sorted(set(filter(keep, values[axis])))
        return _Line(axis, ladder or [base[axis]], lambda size: base | {axis: size}, base[axis], whole=True)

    if queries == keys:
        yield along("keys", bool)._replace(
            name="length", at=lambda size: base | {"queries": size, "keys": size}
        )
    else:  # having as many queries as keys is a path of its own, not a threshold
        yield along("queries", lambda size: size != keys and (size < keys) == (queries < keys))
        yield along("keys", lambda size: size != queries and (queries < size) == (queries < keys))
    yield along("batch", bool)
    if drawer.is_bound:
        return
    group = heads // kv_heads
    groups = sorted({h // kv for h, kv in values["heads"] if kv == kv_heads} | {group})
    yield _Line("group size", groups, lambda size: base | {"heads": (size * kv_heads, kv_heads)}, group)
    counts = sorted({kv for h, kv in values["heads"] if h == kv * group} | {kv_heads})
    yield _Line("KV heads", counts, lambda size: base | {"heads": (size * group, size)}, kv_heads)
    if d == dv:
        sizes = sorted({one for one, other in values["dims"] if one == other} | {d})
        yield _Line("head size", sizes, lambda size: base | {"dims": (size, size)}, d)


def _middles(low: int, high: int, line: _Line) -> Iterator[int]:
    """Sizes between the two, from the most telling: most thresholds are at a power of two."""
    if line.whole:
        for beside in (1, -1):
            marks = [
                mark for bit in range(high.bit_length() + 1) if low < (mark := (1 << bit) + beside) < high
            ]
            yield from marks[len(marks) // 2 :][:1]
        yield from (size for size in ((low + high) // 2 | 1, low + 1) if low < size < high)
    between = line.ladder[bisect_right(line.ladder, low) : bisect_left(line.ladder, high)]
    yield from between[len(between) // 2 :][:1]
