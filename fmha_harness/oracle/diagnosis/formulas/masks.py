"""Wrong ways to treat hidden keys and the last tile, whatever the mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fmha_harness.oracle.diagnosis.formula import Formula, weighed
from fmha_harness.oracle.diagnosis.variations import LENGTH
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block

TILES = (16, 32, 64, 128, 256)
_PENALTIES = (1e4, 5e4, 65504.0, 1e3, 1e5)


def formulas(problem: Problem) -> Iterator[Formula]:
    for size in dict.fromkeys((*problem.claims.tiles, *TILES)):
        dropped, padded = partial(_drop_last_tile, size), partial(_pad_keys, size)
        text = "the keys of the last, partial tile are dropped"
        yield Formula("last_tile_dropped", text, amend=dropped, of_mask=True, varied=(LENGTH,))
        yield Formula("padding_counts", "the padding of the last tile of keys is not masked", amend=padded)
    if any(feature.hides for feature in problem.features):
        yield Formula(
            "empty_rows_see_all", "a row that sees no key gives the mean of V, not zeros", amend=_mean
        )
        for penalty in _PENALTIES:
            text = "hidden scores get a finite penalty, not minus infinity, so a large one leaks through"
            yield Formula("finite_mask", text, amend=partial(_penalise, penalty, True))
            yield Formula("finite_mask", text, amend=partial(_penalise, penalty, False))


def _drop_last_tile(size: int, block: Block) -> Block:
    key = block.tile.key
    return weighed(block, block.scores, block.visible & (key < (len(key) // size * size or len(key))))


def _pad_keys(size: int, block: Block) -> Block:
    return weighed(block, block.scores, block.visible, zero_keys=-len(block.tile.key) % size)


def _mean(block: Block) -> Block:
    empty = ~block.visible.any(-1, keepdim=True)
    even = weighed(block, block.scores.where(~empty, 0), block.visible | empty)
    mean = block.v.double().mean(2)[:, :, None, None].nan_to_num()
    return replace(even, out=even.out.where(~empty, mean), lse=block.lse)


def _penalise(penalty: float, spares_empty_rows: bool, block: Block) -> Block:
    reached = block.visible | (block.visible.any(-1, keepdim=True) if spares_empty_rows else True)
    return weighed(block, block.scores - penalty * ~block.visible, reached)
