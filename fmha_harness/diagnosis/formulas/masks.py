"""Wrong ways to treat hidden keys and the edges of a mask, whatever the mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from torch import Tensor

from fmha_harness.attention.feature import Feature
from fmha_harness.attention.tile import Tile
from fmha_harness.diagnosis.formula import Formula, Given, weighed, with_weights
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block

TILES = (16, 32, 64, 128, 256)
_PENALTIES = (1e4, 5e4, 65504.0, 1e3, 1e5, 100.0)

Edges = tuple[Tensor | None, Tensor | None]


def formulas(problem: Problem) -> Iterator[Formula]:
    for feature in problem.features:
        if feature.overrides("span"):
            yield from _by_tiles(feature, tile_sizes(problem))
    if any(feature.hides for feature in problem.features):
        yield Formula(
            "empty_rows_see_all", "a row that sees no key gives the mean of V, not zeros", amend=_mean
        )
        for penalty in _PENALTIES:
            text = "hidden scores get a finite penalty, not minus infinity, so a large one leaks through"
            yield Formula("finite_mask", text, amend=partial(_penalise, penalty, True))
            yield Formula("finite_mask", text, amend=partial(_penalise, penalty, False))
        for name, text, amend in (
            ("hidden_scores_zero", "hidden scores are set to 0, not to minus infinity", _zeroed),
            ("mask_after_softmax", "the mask comes after the softmax, so the sum has hidden keys too", _late),
        ):
            yield Formula(name, text, amend=amend, rare=True)


def tile_sizes(problem: Problem) -> tuple[int, ...]:
    return tuple(dict.fromkeys((*problem.claims.tiles, *TILES, 8)))


def _by_tiles(feature: Feature, sizes: tuple[int, ...]) -> Iterator[Formula]:
    """A tile of keys is kept or skipped whole, or a tile of rows shares one edge."""

    def formula(name: str, text: str, form: object, span: Callable[[Tile], Edges]) -> Formula:
        def alter(given: Given) -> Given:
            features = tuple(f.but(span=span) if f is feature else f for f in given.problem.features)
            return given._replace(problem=replace(given.problem, features=features))

        text = f"the {feature.name} mask {text}"
        return Formula(f"{feature.name}_{name}", text, alter, of_mask=True, form=form, rare=True)

    def rounded(size: int, outwards: bool, both: bool, tile: Tile) -> Edges:
        first, last = feature.span(tile)
        if last is not None and (both or first is None):
            last = (last + (size if outwards else 1)) // size * size - 1
        return None if first is None else (first + (0 if outwards else size - 1)) // size * size, last

    def of_row(size: int, is_last: bool, both: bool, tile: Tile) -> Edges:
        rows = (tile.rows // size * size + (size - 1) * is_last).clamp(max=len(tile.key) - tile.offset - 1)
        first, last = feature.span(replace(tile, rows=rows))
        return first, last if both or first is None else feature.span(tile)[1]

    for size, way, both in product(sizes, (True, False), (False, True)):
        name, does = ("edge_tile_seen", "sees all of") if way else ("edge_tile_skipped", "skips")
        text = f"is applied to whole tiles of keys: a row {does} the tile at its edge"
        yield formula(name, text, (size, both), partial(rounded, size, way, both))
        text = f"gives all rows of a tile of queries the edge of its {'last' if way else 'first'} row"
        yield formula("edge_shared", text, (size, way, both), partial(of_row, size, way, both))


def _zeroed(block: Block) -> Block:
    return weighed(block, block.scores * block.visible, block.visible | True)


def _late(block: Block) -> Block:
    unmasked = weighed(block, block.scores, block.visible | True)
    return with_weights(unmasked, unmasked.weights * block.visible)


def _mean(block: Block) -> Block:
    empty = ~block.visible.any(-1, keepdim=True)
    even = weighed(block, block.scores.where(~empty, 0), block.visible | empty)
    mean = block.v.double().mean(2)[:, :, None, None].nan_to_num()
    return replace(even, out=even.out.where(~empty, mean), lse=block.lse)


def _penalise(penalty: float, spares_empty_rows: bool, block: Block) -> Block:
    reached = block.visible | (block.visible.any(-1, keepdim=True) if spares_empty_rows else True)
    return weighed(block, block.scores - penalty * ~block.visible, reached)
