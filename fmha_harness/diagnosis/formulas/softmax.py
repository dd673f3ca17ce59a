"""Wrong ways to put a softmax together from tiles, or from splits of the keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from fmha_harness.attention.tile import Tile
from fmha_harness.diagnosis.formula import Formula, weighed, with_weights
from fmha_harness.diagnosis.formulas.masks import tile_sizes
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block

Split = Callable[[Tile], Tensor]
"""For each key, the index of its split."""
Shares = Callable[[Tensor, Tensor], Tensor]
"""From each split's LSE and its largest score, to its share of the output."""

_COUNTS = (2, 3, 4, 8, 16)
_MERGES: dict[tuple[str, str], list[Shares]] = {
    ("splits_averaged", "the splits of the keys are averaged, not weighted by their LSEs"): [
        lambda lse, top: (lse > -math.inf) / (lse > -math.inf).sum(-1, keepdim=True).double(),
        lambda lse, top: lse.new_ones(lse.shape) / lse.shape[-1],
    ],
    ("splits_summed", "the splits of the keys are added up, not weighted by their LSEs"): [
        lambda lse, top: lse.new_ones(lse.shape)
    ],
    ("splits_in_wrong_base", "the parts' LSEs are in base 2, but are merged as natural logs"): [
        lambda lse, top: (lse / math.log(2)).softmax(-1)
    ],
    ("splits_in_wrong_base", "the parts' LSEs are natural logs, but are merged as if in base 2"): [
        lambda lse, top: (lse * math.log(2)).softmax(-1)
    ],
    ("splits_by_max", "the splits of the keys are weighted by their maxima alone, without their sums"): [
        lambda lse, top: top.softmax(-1)
    ],
    ("splits_not_rescaled", "the splits of the keys are merged without rescaling to one maximum"): [
        lambda lse, top: (lse - top).nan_to_num(-math.inf).softmax(-1)
    ],
    ("empty_splits_count", "a split with no visible key is merged with an LSE of 0, not minus infinity"): [
        lambda lse, top: lse.nan_to_num(neginf=0.0).softmax(-1)
    ],
}


def formulas(problem: Problem) -> Iterator[Formula]:
    yield Formula(
        "not_normalised", "the output is not divided by the softmax's sum", amend=_undivided, rare=True
    )
    text = "the softmax's sum has 1 added to it"
    yield Formula("sum_starts_at_one", text, amend=_one_more, rare=True)
    longest = max(group.keys for group in problem.groups)
    for size in (size for size in tile_sizes(problem) if size < longest):
        for name, what, stale in (
            ("output_not_rescaled", "the accumulated output is not", (True, False)),
            ("sum_not_rescaled", "the running sum is not", (False, True)),
            ("nothing_rescaled", "neither the running sum nor the output is", (True, True)),
        ):
            text = f"{what} rescaled when a later tile of keys raises the maximum"
            yield Formula(name, text, amend=partial(_online, size, *stale), form=size, rare=True)
    for form, split in splits(problem).items():
        for (name, text), ways in _MERGES.items():
            for way, shares in enumerate(ways):
                amend = partial(_merged, split, shares)
                yield Formula(name, text, amend=amend, form=(form, text, way), rare=True)


def split_counts(problem: Problem) -> dict[object, int]:
    """The usual numbers of splits, and those that the case gives to the kernel's own parameters."""
    own = {name: int(label) for name, label in problem.case.vary or () if label.isdigit() and int(label)}
    return {**own, **{count: count for count in _COUNTS}}


def splits(problem: Problem) -> dict[object, Split]:
    longest = max(group.keys for group in problem.groups)
    sizes = (size for size in (*tile_sizes(problem), 512, 1024) if size < longest)
    found: dict[object, Split] = {size: partial(_of_size, size) for size in sizes}
    for form, count in split_counts(problem).items():
        found[form, "even"], found[form, "rounded up"] = partial(_even, count), partial(_rounded_up, count)
    return found | {"prefix": _at_the_queries}


def _of_size(size: int, tile: Tile) -> Tensor:
    return _keys(tile) // size


def _rounded_up(count: int, tile: Tile) -> Tensor:
    return _keys(tile) // max(-(-len(tile.key) // count), 1)


def _even(count: int, tile: Tile) -> Tensor:
    size, longer = divmod(len(tile.key), count)
    return (_keys(tile) // (size + 1)).maximum((tile.key - longer) // max(size, 1))


def _at_the_queries(tile: Tile) -> Tensor:
    """The cached keys, and the queries' own."""
    return (_keys(tile) >= tile.offset).long()


def _keys(tile: Tile) -> Tensor:
    keys: Tensor = tile.key
    return keys


def by_split(values: Tensor, parts: Tensor, reduce: str, start: float) -> Tensor:
    """[..., key] to [..., split]."""
    count = int(parts[-1]) + 1 if len(parts) else 1
    totals = values.new_full((*values.shape[:-1], count), start)
    return totals.scatter_reduce_(-1, parts.expand(values.shape), values, reduce)


def _masked(block: Block) -> Tensor:
    return block.scores.where(block.visible, -math.inf)


def _top(block: Block) -> Tensor:
    return by_split(_masked(block), block.tile.key * 0, "amax", -math.inf)


def _exp(scores: Tensor, top: Tensor) -> Tensor:
    return (scores - top.nan_to_num(neginf=0.0)).exp()


def _undivided(block: Block) -> Block:
    return with_weights(block, _exp(_masked(block), _top(block)))


def _one_more(block: Block) -> Block:
    return replace(
        weighed(
            block, block.scores - (top := _top(block).nan_to_num(neginf=0.0)), block.visible, zero_keys=1
        ),
        scores=block.scores,
        lse=block.lse.logaddexp(top).where(block.lse > -math.inf, block.lse),
    )


def _online(size: int, stale_output: bool, stale_sum: bool, block: Block) -> Block:
    scores, parts = _masked(block), block.tile.key // size
    running = by_split(scores, parts, "amax", -math.inf).cummax(-1).values
    top = running[..., -1:]
    stale, fresh = _exp(scores, running[..., parts]), _exp(scores, top)
    total = (stale if stale_sum else fresh).sum(-1, keepdim=True)
    lse = (top + total.log()).logaddexp(block.tile.extra_logit())
    weights = (stale if stale_output else fresh) * _exp(top, lse)
    return replace(with_weights(block, weights), lse=lse)


def _merged(split: Split, shares: Shares, block: Block) -> Block:
    scores, parts = _masked(block), split(block.tile)
    top = by_split(scores, parts, "amax", -math.inf)
    terms = _exp(scores, top[..., parts])
    sums = by_split(terms, parts, "sum", 0)
    factors = (shares(top + sums.log(), top) / sums).nan_to_num(0, 0, 0)
    return with_weights(block, terms * factors[..., parts])
