"""How the lengths of a batch differ from one sequence to the next."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from random import Random

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import sequence_groups
from fmha_harness.search.axes import Sketch

MOST_RUNS = 4
"""A ragged batch has at most this many runs of equal sequences. The oracle's cost grows with the runs."""
LOOKS = 4
"""The most ways in which a ragged batch may look like a simpler one. A sketch's `look` chooses among them."""
_DECEPTIVE = 0.2


class BatchKind(IntEnum):
    EVEN = 0
    RAGGED = 1
    EMPTY = 2
    """Ragged, and some sequences have no queries, no keys, or neither."""
    MIXED = 3
    """Some sequences decode, beside others that prefill."""
    SHARED = 4
    """Ragged, with the first pages in common."""


def spread_of(case: FmhaArgs) -> BatchKind:
    groups = sequence_groups(case)
    if case.shared_prefix:
        return BatchKind.SHARED
    if any(g.queries == 1 < g.keys for g in groups) and any(g.queries > 1 for g in groups):
        return BatchKind.MIXED
    return BatchKind.RAGGED if len(groups) > 1 else BatchKind.EVEN


def lacks(spread: BatchKind, claims: Claims) -> str | None:
    """Why a batch of this kind can't reach the kernel in one call. The oracle would split it into several."""
    packs_queries = "cu_seqlens_q" in claims.features
    if spread is BatchKind.SHARED and "paged" not in claims.layouts:
        return "it has no paged layout"
    if spread is BatchKind.RAGGED and not (packs_queries or "kv_lens" in claims.features):
        return "its layout has one length for a whole batch"
    if spread is BatchKind.MIXED and not packs_queries:
        return lacks(BatchKind.RAGGED, claims) or "its layout has one number of queries for a whole batch"
    return None


def carries(feature: Feature, spread: BatchKind, claims: Claims) -> bool:
    """Whether it takes this feature to put a batch of that kind into one call."""
    if spread is BatchKind.SHARED:
        return feature.key == "block_table"
    is_cache = feature.key == "block_table" or feature.name == "padded cache"
    return is_cache and spread in (BatchKind.RAGGED, BatchKind.MIXED) and "thd" not in claims.layouts


def members(sketch: Sketch, taken: Mapping[str, Sequence[int]], claims: Claims) -> list[tuple[int, int]]:
    """Each sequence's queries and keys, of lengths that the kernel takes, and in a random order."""
    queries, keys, batch, spread = sketch["queries"], sketch["keys"], sketch["batch"], sketch["spread"]
    draw = Random(sketch["seed"])
    own_queries = "cu_seqlens_q" in claims.features or lacks(BatchKind.RAGGED, claims) is not None
    varies_queries = own_queries and (queries == keys or queries > 16 or draw.random() < 0.5)

    def shorter(axis: str, least: int) -> int:
        share = draw.choice((draw.random(), draw.random(), draw.random() ** 6, 1 - draw.random() / 32))
        values = taken[axis]
        at = max(bisect_right(values, share * sketch[axis]) - 1, bisect_left(values, least))
        return int(min(values[min(at, len(values) - 1)], sketch[axis]))

    def other(turn: int) -> tuple[int, int]:
        if spread is BatchKind.EMPTY and turn != 2:
            return draw.choice([(queries, 0), *([(0, 0), (0, keys)] if own_queries and queries > 1 else [])])
        if spread is BatchKind.MIXED and turn != 2:
            return 1, shorter("keys", 2)
        rows = shorter("queries", 1) if varies_queries else queries
        if queries == keys:
            return rows, rows
        return rows, shorter("keys", max(rows * (queries < keys), keys // 2 * (spread is BatchKind.SHARED)))

    look = sketch.get("look", draw.randrange(LOOKS) if draw.random() < _DECEPTIVE else None)
    if look is not None and (looks := list(_deceptive(sketch, claims, draw))):
        return looks[look % len(looks)]
    pairs = [(queries, keys), *map(other, range(1, min(batch, draw.randint(2, MOST_RUNS))))]
    draw.shuffle(pairs)
    cuts = [0, *sorted(draw.sample(range(1, batch), len(pairs) - 1)), batch]
    return [
        pair for pair, (start, stop) in zip(pairs, pairwise(cuts), strict=True) for _ in range(start, stop)
    ]


def _deceptive(sketch: Sketch, claims: Claims, draw: Random) -> Iterator[list[tuple[int, int]]]:
    """Ragged batches that a kernel's shortcut may take for simpler ones, by their totals or their maxima."""
    queries, keys, batch = sketch["queries"], sketch["keys"], sketch["batch"]
    packs = "cu_seqlens_q" in claims.features
    has_limits = claims.key_lens or claims.declares("whole_tiles") or (claims.query_lens and queries > 1)
    if has_limits or sketch["spread"] is not BatchKind.RAGGED or batch < 2 or keys < 3:
        return
    if packs and not claims.declares("equal_lengths"):
        if 1 < queries <= batch:  # as many queries as sequences, as in a decode
            yield [(queries, keys), *[(0, keys)] * (queries - 1), *[(1, keys)] * (batch - queries)]
        if queries == keys:  # the maxima of self-attention, and then its totals too
            short, whole = draw.randrange(1, keys), [(keys, keys)] * (batch - 2)
            yield from ([(short, keys), *whole, (keys, last)] for last in (keys, short))
    # The first and the last have the mean lengths.
    rows = draw.randrange((queries + 1) // 2) if packs else 0
    step = max(rows, 1) if queries == keys else draw.randint(min(rows, keys // 2), (keys - 1) // 2 + 1)
    step = min(step, (keys - 1) // 2, (keys - queries) // 2 + rows if queries < keys else keys)
    rows = step if queries == keys else rows
    mean: list[tuple[int, int]] = [(queries - rows, keys - step)]
    ends: list[tuple[int, int]] = [(queries, keys), (queries - 2 * rows, keys - 2 * step)]
    yield [*mean * ((batch - 1) // 2), *draw.sample(ends, 2), *mean * ((batch - 2) // 2)]
