"""Pairs of calls in one process, where the second may be served with what was kept from the first."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from random import Random

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.search.axes import SIZES, Setting, Sketch
from fmha_harness.search.cost import cost, page_cost
from fmha_harness.search.drawing import Drawer
from fmha_harness.search.regimes import ANY_SIZES, Regime
from fmha_harness.search.space import Space

_TRIES = 12
_MOST_COST = 16.0
_DENSITY = 0.25
_FIRST = {"probe": "noise"}
"""It repeats its call, which fills a cache that waits for the second."""
_OF_KEYS = ("one key fewer", "more keys", "fewer keys", "whole tiles")
_KINDS = ("strides", "other lengths", "same totals", "larger", "smaller", *_OF_KEYS, *_OF_KEYS[1:])
_SEVERAL_TILES = range(130, 1200)


def pairs(drawer: Drawer, draw: Random, turns: int) -> Iterator[FmhaArgs]:
    """A plan, workspace or tuned choice is stored under a key. A pair differs in what a key might omit."""
    space, regimes = drawer.space, drawer.regimes()
    built_in = (
        () if drawer.is_bound else ("KV heads", "dv", "heads", "dims", *space.settings, *space.settings)
    )
    decode = [regime for regime in space.anchors if regime.name == "decode"]
    kinds = [*_KINDS, *_KINDS, "queries", "batch", *built_in] * turns
    for turn, kind in enumerate(kinds):
        # A graph is captured above all for decode, so each feature has one of its pairs there.
        is_first = kind in space.settings and kind not in kinds[:turn]
        for regime in islice(chain(decode * 3 * is_first, regimes), _TRIES):
            later = drawer.best(
                [regime], 2, forced=kind if kind in space.settings else None, density=_DENSITY
            )
            if kind in _OF_KEYS:
                keys = [keys for keys in space.ladder(regime, "keys") if keys in _SEVERAL_TILES]
                later = later | {"keys": draw.choice(keys or [later["keys"]])}
            if space.refusal(later) or not _shows(kind, later, space):
                continue
            earlier, own = _earlier(kind, later, regime, drawer, draw)
            is_cheap = cost(earlier) + cost(later) < _MOST_COST + 3 * cost(space.anchors[ANY_SIZES])
            if (earlier != later or own) and is_cheap and not space.refusal(earlier, **own):
                if kind in space.settings and kinds[:turn].count(kind) % 2:
                    earlier, later = later, earlier
                first = space.case(earlier, **_FIRST | own)
                probe = "strided" if kind == "strides" and own.get("probe") != "strided" else "quick"
                yield space.case(later, probe=probe, after=(" ".join(first.to_flags()),))
                break


def _shows(kind: str, sketch: Sketch, space: Space) -> bool:
    return kind not in space.settings or space.features[kind].has_effect(space.case(sketch))


def _earlier(
    kind: str, later: Sketch, regime: Regime, drawer: Drawer, draw: Random
) -> tuple[Sketch, Setting]:
    """The first call of a pair, and fields of its own."""
    space, case = drawer.space, drawer.space.case(later)
    (heads, _), (d, _) = later["heads"], later["dims"]
    if kind == "strides":
        return later, {"probe": draw.choice(("noise", "strided"))}
    if kind in ("other lengths", "same totals") and not case.kv_lens:
        return later, {}
    if kind == "other lengths":
        return later | {"seed": later["seed"] + 1}, {}
    if kind == "same totals" and case.kv_lens:
        return later, {"q_lens": case.q_lens and case.q_lens[::-1], "kv_lens": case.kv_lens[::-1]}
    if kind in _OF_KEYS:  # an autotuner's bucket ends at a power of two
        keys = later["keys"]
        sizes = (keys - 1, 1 << keys.bit_length() + 1, keys // 3, 1 << keys.bit_length())
        return later | {"keys": max(sizes[_OF_KEYS.index(kind)], 1)}, {}
    if kind in ("larger", "smaller"):
        changed = {}
        for axis in ("queries", "keys", "batch"):
            low, high = (later[axis], 3 * later[axis]) if kind == "larger" else (0, later[axis])
            values = [value for value in space.ladder(regime, axis) if low <= value <= high]
            changed[axis] = draw.choice(values or [later[axis]])
        return later | changed | ({"queries": changed["keys"]} if regime.cached is False else {}), {}
    if kind in ("KV heads", "dv"):
        axis, same = ("heads", heads) if kind == "KV heads" else ("dims", d)
        values = [pair for pair in space.values[axis] if pair[0] == same]
    else:
        axis, values = kind, space.ladder(regime, kind) if kind in SIZES else space.values[kind]
    others = [value for value in values if value != later[axis]]
    if axis in space.settings:
        pages = {value: space.settings[axis][value].get("tokens_per_block", 0) for value in others}
        others = [value for value in others if page_cost(later, pages[value]) < _MOST_COST]
    others = [value for value in others if cost(later | {axis: value}) < 2 * cost(later) + _MOST_COST]
    return later | {axis: draw.choice(others or [later[axis]])}, {}
