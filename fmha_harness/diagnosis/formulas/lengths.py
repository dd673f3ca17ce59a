"""Wrong ideas of where a sequence's keys begin and end."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.diagnosis.formula import Formula, Given, weighed
from fmha_harness.diagnosis.formulas.masks import TILES, tile_sizes
from fmha_harness.diagnosis.formulas.softmax import split_counts
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block

Length = Callable[[int], int]
"""From the number of a sequence's keys to the number that the kernel works with."""

_LIMITS = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 32768, 65536)


def formulas(problem: Problem) -> Iterator[Formula]:
    for size in dict.fromkeys((*problem.claims.tiles, *TILES)):
        text, whole = "the keys of the last, partial tile are dropped", partial(_whole_tiles, size)
        yield Formula("last_tile_dropped", text, amend=partial(_up_to, whole), of_mask=True, form=size)
        text = "the padding of the last tile of keys is not masked"
        yield Formula("padding_counts", text, amend=partial(_pad_keys, size), form=size)
    # A tensor that is drawn for each key has no values for another length.
    is_plain = all(p.axes in ("", "h") for feature in problem.features for p in feature.parameters)
    for name, text, form, length in _lengths(problem):
        yield Formula(name, text, amend=partial(_up_to, length), of_mask=True, form=(form, 0), rare=True)
        if is_plain:
            yield Formula(name, text, partial(_with_length, length), of_mask=True, form=(form, 1), rare=True)
    for name, text, form, kept in _gaps(problem):
        yield Formula(name, text, amend=partial(_keeping, kept), of_mask=True, form=form, rare=True)


def _lengths(problem: Problem) -> Iterator[tuple[str, str, object, Length]]:
    every, page = [group.keys for group in problem.groups], problem.page_size
    yield "last_key_dropped", "each sequence's last key is left out", None, lambda keys: max(keys - 1, 0)
    yield "one_key_too_many", "each sequence is taken to have one more key", None, lambda keys: keys + 1
    if len(set(every)) > 1:
        for which, one in (
            ("first", every[0]),
            ("last", every[-1]),
            ("longest", max(every)),
            ("shortest", min(every)),
        ):
            text = f"every sequence is taken to have as many keys as the {which}"
            yield "length_shared", text, which, partial(_always, one)
    if problem.layout == "paged":
        yield "last_page_dropped", "the last, partial page is dropped", None, partial(_rounded_down, page)
        yield (
            "last_page_whole",
            "the unused slots of the last page are not masked",
            None,
            partial(_rounded_up, page),
        )
    for size in tile_sizes(problem):
        yield (
            "last_tile_dropped",
            "the keys of the last, partial tile are dropped",
            size,
            partial(_rounded_down, size),
        )
        yield (
            "padding_counts",
            "the padding of the last tile of keys is not masked",
            size,
            partial(_rounded_up, size),
        )
        yield (
            "last_tile_skipped",
            "the loop over keys ends one tile early",
            size,
            partial(_but_last_tile, size),
        )
    for form, count in split_counts(problem).items():
        text = "the keys that are left over after equal splits are dropped"
        yield "split_remainder_dropped", text, form, partial(_rounded_down, count)
    for limit in _LIMITS:
        if limit < max(every):
            yield "keys_capped", f"only the first {limit} keys are read", limit, partial(min, limit)


def _gaps(problem: Problem) -> Iterator[tuple[str, str, object, Callable[[Tensor], Tensor]]]:
    yield "first_key_dropped", "each sequence's first key is left out", None, lambda key: key > 0
    for size in (*tile_sizes(problem), 512):
        yield "first_tile_skipped", "the first tile of keys is left out", size, partial(_past_first, size)
        yield (
            "tile_edge_dropped",
            "the last key of each tile or split is left out",
            size,
            partial(_inner, size),
        )
        yield "last_tile_only", "only the last tile or split of keys counts", size, partial(_in_last, size)
        if problem.layout == "paged":
            text = "the tiles in a page are counted by rounding down, so its last keys are left out"
            yield "page_tail_dropped", text, size, partial(_in_whole_tiles, problem.page_size, size)


def _always(length: int, keys: int) -> int:
    return length


def _rounded_down(size: int, keys: int) -> int:
    return keys // size * size


def _rounded_up(size: int, keys: int) -> int:
    return keys + -keys % size


def _whole_tiles(size: int, keys: int) -> int:
    return _rounded_down(size, keys) or keys


def _but_last_tile(size: int, keys: int) -> int:
    return max(_rounded_up(size, keys) - size, 0)


def _past_first(size: int, key: Tensor) -> Tensor:
    return key >= size


def _inner(size: int, key: Tensor) -> Tensor:
    return key % size < size - 1


def _in_last(size: int, key: Tensor) -> Tensor:
    return key >= _but_last_tile(size, len(key))


def _in_whole_tiles(page: int, size: int, key: Tensor) -> Tensor:
    return key % page < _whole_tiles(size, page)


def _keeping(kept: Callable[[Tensor], Tensor], block: Block) -> Block:
    return weighed(block, block.scores, block.visible & kept(block.tile.key))


def _up_to(length: Length, block: Block) -> Block:
    """The rows keep their positions."""
    return _keeping(lambda key: key < length(len(key)), block)


def _with_length(length: Length, given: Given) -> Given:
    """The rows' positions move with it. Keys past the end are zeros."""
    keys = given.batch.group.keys
    k, v = (
        torch.nn.functional.pad(x, (0, 0, 0, length(keys) - keys)) for x in (given.batch.k, given.batch.v)
    )
    return given._replace(batch=replace(given.batch, k=k, v=v))


def _pad_keys(size: int, block: Block) -> Block:
    return weighed(block, block.scores, block.visible, zero_keys=-len(block.tile.key) % size)
