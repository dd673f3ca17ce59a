"""Wrong ways to decide which keys a row sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from fmha_harness.oracle.diagnosis.formula import Formula, Given, Tile
from fmha_harness.oracle.diagnosis.variations import BATCH, HEADS, LENGTH, WINDOW
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block

TILES = (16, 32, 64, 128, 256)
_PENALTIES = (1e4, 5e4, 65504.0, 1e3, 1e5)
_TOP_LEFT = "is aligned at the top left: it counts from row i, not from i + keys - queries"

Move = Callable[[Tile], Tensor | None]
"""The position from which one edge of the mask is measured. None if the edge is ignored."""


def formulas(problem: Problem) -> Iterator[Formula]:
    mask = problem.masking
    left, right = mask.window or (None, None)
    if mask.causal:
        yield _edges("top_left", f"the causal mask {_TOP_LEFT}", causal=_row)
        yield _edges("causal_sees_next_key", "the causal mask is one key too wide", causal=_by(1))
        yield _edges("causal_hides_own_key", "the causal mask hides a row's own key", causal=_by(-1))
        yield _edges("causal_ignored", "the causal mask is not applied", causal=_ignored)
    if mask.window:
        yield _edges("top_left", f"the window {_TOP_LEFT}", left=_row)
        yield _edges("top_left", f"the window {_TOP_LEFT}", left=_row, right=_row)
    for side, size, outwards in (("left", left, -1), ("right", right, 1)):
        if size is not None:
            wide, narrow = (f"the window is one key too {word} on the {side}" for word in ("wide", "narrow"))
            yield _edges("window_too_wide", wide, **{side: _by(outwards)})
            yield _edges("window_too_narrow", narrow, **{side: _by(-outwards)})
            yield _edges("window_ignored", f"the window's {side} edge is not applied", **{side: _ignored})
    if left is not None and right is not None:
        yield _edges("window_ignored", "the window is not applied", left=_ignored, right=_ignored)
        yield _edges("window_too_wide", "the window is one key too wide each way", left=_by(-1), right=_by(1))
        yield _edges(
            "window_too_narrow", "the window is one key too narrow each way", left=_by(1), right=_by(-1)
        )
    if mask.chunk_size:
        yield _edges("top_left", f"the chunk mask {_TOP_LEFT}", chunk=_row)
        yield _edges("chunks_ignored", "the chunks are not applied", chunk=_ignored)
    if mask.causal and (mask.window or mask.chunk_size):
        yield _edges("top_left", f"the mask {_TOP_LEFT}", causal=_row, left=_row, right=_row, chunk=_row)
    if mask.pattern:
        yield from _of_given_mask()
    for size in dict.fromkeys((*problem.claims.tiles, *TILES)):
        dropped, padded = partial(_drop_last_tile, size), partial(_pad_keys, size)
        text = "the keys of the last, partial tile are dropped"
        yield Formula("last_tile_dropped", text, amend=dropped, of_mask=True, varied=(LENGTH,))
        yield Formula("padding_counts", "the padding of the last tile of keys is not masked", amend=padded)
    if any(mask):
        yield Formula(
            "empty_rows_see_all", "a row that sees no key gives the mean of V, not zeros", amend=_mean
        )
        for penalty in _PENALTIES:
            text = "hidden scores get a finite penalty, not minus infinity, so a large one leaks through"
            yield Formula("finite_mask", text, amend=partial(_penalise, penalty, True))
            yield Formula("finite_mask", text, amend=partial(_penalise, penalty, False))


def _row(tile: Tile) -> Tensor:
    return tile.row


def _ignored(_: Tile) -> None:
    return None


def _by(keys: int) -> Move:
    return lambda tile: tile.position + keys


def _edges(name: str, text: str, **moves: Move) -> Formula:
    def amend(tile: Tile) -> Block:
        mask, key, given = tile.given.problem.masking, tile.key, tile.given.batch.mask
        causal, first, last, chunk = (
            moves.get(e, _by(0))(tile) for e in ("causal", "left", "right", "chunk")
        )
        left, right = mask.window or (None, None)
        visible = (key >= 0).expand(len(tile.rows), -1) if given is None else tile.cut(given)
        if mask.causal and causal is not None:
            visible = visible & (key <= causal)
        if left is not None and first is not None:
            visible = visible & (key >= first - left)
        if right is not None and last is not None:
            visible = visible & (key <= last + right)
        if mask.chunk_size and chunk is not None:
            visible = visible & (key // mask.chunk_size == chunk // mask.chunk_size)
        return tile.weighed(tile.block.scores, visible)

    varied = (LENGTH, WINDOW) if name.startswith("window") else (LENGTH,)
    return Formula(name, text, amend=amend, of_mask=True, varied=varied)


def _of_given_mask() -> Iterator[Formula]:
    changes: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
        ("mask_ignored", "the `mask` argument is not applied"): lambda mask: mask | True,
        ("mask_inverted", "`mask` is read the wrong way round: true means visible"): lambda mask: ~mask,
        ("mask_of_first_head", "every head uses the `mask` of head 0"): lambda mask: mask[:, :1],
        ("mask_of_first_sequence", "every sequence uses the `mask` of sequence 0"): lambda mask: mask[:1],
    }
    varied = {"mask_of_first_head": HEADS, "mask_of_first_sequence": BATCH}
    for (name, text), change in changes.items():
        alter = partial(_change_mask, change)
        yield Formula(name, text, alter, of_mask=True, varied=(varied.get(name, LENGTH),))


def _change_mask(change: Callable[[Tensor], Tensor], given: Given) -> Given:
    mask = given.batch.mask
    assert mask is not None
    return given._replace(batch=replace(given.batch, mask=change(mask).expand(mask.shape)))


def _drop_last_tile(size: int, tile: Tile) -> Block:
    kept = tile.key_count // size * size or tile.key_count
    return tile.weighed(tile.block.scores, tile.block.visible & (tile.key < kept))


def _pad_keys(size: int, tile: Tile) -> Block:
    return tile.weighed(tile.block.scores, tile.block.visible, zero_keys=-tile.key_count % size)


def _mean(tile: Tile) -> Block:
    block = tile.block
    empty = ~block.visible.any(-1, keepdim=True)
    even = tile.weighed(block.scores.where(~empty, 0), block.visible | empty)
    mean = block.v.double().mean(2)[:, :, None, None].nan_to_num()
    return replace(even, out=even.out.where(~empty, mean), lse=block.lse)


def _penalise(penalty: float, spares_empty_rows: bool, tile: Tile) -> Block:
    visible = tile.block.visible
    reached = visible | (visible.any(-1, keepdim=True) if spares_empty_rows else True)
    return tile.weighed(tile.block.scores - penalty * ~visible, reached)
