"""Faults that leave NaN or zeros, which no formula can match. Each is known by the rows that it spoils."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.parts import Setting, shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.diagnosis.formulas.masks import TILES
from fmha_harness.diagnosis.formulas.softmax import Split, by_split, splits
from fmha_harness.diagnosis.observation import Observation
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, blocks

_UNDERFLOW_GAP = 8.0
"""From about here, a weight is below the normal range of fp16."""
_OVERFLOW, _FP16_LARGEST = 89.0, 6e4


class Symptom(NamedTuple):
    name: str
    text: str
    control: Setting | None = None
    """Takes the suspect away. The kernel must then pass."""
    rare: bool = False
    is_conclusive: bool = True
    """False where any fault that spoils every row would look the same."""


Rows = Callable[[Callable[[Block], Tensor]], Tensor]
"""Applies a test to every row of every probe."""


def symptoms(observations: list[Observation], *, whole: bool) -> Iterator[Symptom]:
    """Those that pick out the wrong rows, over all these probes. `whole` says that none is left out."""
    wrong = torch.cat([(errors > 1).flatten() for seen in observations for errors in seen.row_errors])
    outputs = [found.out for seen in observations for found in seen.found]
    spoilt = torch.cat([~out.isfinite().all(-1).flatten() for out in outputs])
    zero = torch.cat([(out == 0).all(-1).flatten() for out in outputs])
    problem, lost = observations[0].problem, (spoilt | zero) & wrong

    def rows(test: Callable[[Block], Tensor]) -> Tensor:
        return torch.cat([_by_row(seen, at, test) for seen in observations for at in range(len(seen.found))])

    if zero.all():
        yield Symptom("all_zeros", "the output is all zeros")
        return
    if all(seen.fails == (seen.inputs.probe.memory != "contiguous") for seen in observations):
        yield Symptom("strides_ignored", "a stride is assumed: contiguous tensors pass, and views do not")
    if torch.equal(wrong, spoilt):
        yield from _of_nan(problem, spoilt, rows)
    if torch.equal(wrong, lost):
        yield from _of_lost_rows(problem, lost, rows)
    if lost.any() or not whole:
        yield from _of_range(problem, wrong, lost, rows, whole)


def _of_nan(problem: Problem, spoilt: Tensor, rows: Rows) -> Iterator[Symptom]:
    plain, sizes = unmasked(problem.case), (*problem.claims.tiles, *TILES)
    if torch.equal(spoilt, rows(lambda block: ~block.visible.any(-1))):
        yield Symptom("empty_rows_nan", "a row that sees no key gives NaN, not zeros", plain)
    if any(torch.equal(spoilt, rows(_first_hidden(size))) for size in sizes):
        text = "a row whose first tile of keys is all hidden gives NaN, as from exp(-inf - -inf)"
        yield Symptom("hidden_tile_nan", text, plain, rare=True)
    elif any(torch.equal(spoilt, rows(_some_hidden(split))) for split in splits(problem).values()):
        text = (
            "a row gives NaN if a part of its keys is empty or all hidden: "
            "the merge meets that part's LSE as +inf, or takes -inf from -inf"
        )
        yield Symptom("empty_split_nan", text, plain | _with_a_prefix(problem.case), rare=True)
    for mistake in (m for feature in problem.features for m in feature.mistakes(problem)):
        if mistake.spoils and _between(rows(_nth(mistake.spoils, 0)), spoilt, rows(_nth(mistake.spoils, 1))):
            yield Symptom(mistake.name, mistake.text, mistake.control or {})


def _of_lost_rows(problem: Problem, lost: Tensor, rows: Rows) -> Iterator[Symptom]:
    live = rows(lambda block: block.visible.any(-1) & block.out.any(-1))
    for size in (*problem.claims.tiles, *TILES):
        tail = rows(_in_last_tile(size))
        if _between(tail & live, lost, tail):
            text = "the last, partial tile of query rows is not computed"
            yield Symptom("last_query_tile_lost", text, rare=True, is_conclusive=bool((live & ~lost).any()))
            return


def _of_range(problem: Problem, wrong: Tensor, lost: Tensor, rows: Rows, whole: bool) -> Iterator[Symptom]:
    def top_within(least: float, most: float) -> Tensor:
        return rows(lambda block: ((top := _top(block)) > least) & (top < most))

    if not (wrong & ~rows(_overshadowed)).any():
        text = "the row maximum is taken before the mask, so a large hidden score wipes out the visible ones"
        yield Symptom("max_before_mask", text, unmasked(problem.case))
    low, high = top_within(-math.inf, -_UNDERFLOW_GAP), top_within(_UNDERFLOW_GAP, math.inf)
    # Scores that 16 bits can hold tell this from an overflow of the scores themselves.
    is_told = not whole or top_within(_OVERFLOW, _FP16_LARGEST).any()
    if not (wrong & ~low).any():
        text = "the row maximum has a finite floor, not minus infinity, so very low scores all underflow"
        yield Symptom("max_has_a_floor", text, rare=True)
    elif (
        is_told
        and not (wrong & ~(low | high)).any()
        and _between(top_within(_OVERFLOW, math.inf), lost, wrong)
    ):
        text = "exp overflows: no maximum is subtracted, in the softmax or where splits are merged"
        yield Symptom("no_max", text)


def _top(block: Block) -> Tensor:
    return block.scores.where(block.visible, -math.inf).logsumexp(-1)


def _in_last_tile(size: int) -> Callable[[Block], Tensor]:
    return lambda block: block.tile.rows >= (len(block.tile.key) - block.tile.offset) // size * size


def _some_hidden(split: Split) -> Callable[[Block], Tensor]:
    def test(block: Block) -> Tensor:
        parts = split(block.tile)
        return by_split(block.visible.double(), parts, "amax", 0).eq(0).any(-1)

    return test


def _by_row(seen: Observation, group: int, test: Callable[[Block], Tensor]) -> Tensor:
    marks = torch.zeros_like(seen.row_errors[group], dtype=torch.bool)
    for block in blocks(seen.problem, seen.inputs.batches[group], seen.expected[group].rows):
        marks[block.index] = test(block).expand(block.lse.shape[:-1]).flatten(1, 2)
    return marks.flatten()


def _between(least: Tensor, rows: Tensor, most: Tensor) -> bool:
    return bool(least.any()) and not (least & ~rows).any() and not (rows & ~most).any()


def _first_hidden(size: int) -> Callable[[Block], Tensor]:
    return lambda block: ~block.visible[..., :size].any(-1) & (len(block.tile.key) > 0)


def _nth(tests: Callable[[Block], tuple[Tensor, Tensor]], which: int) -> Callable[[Block], Tensor]:
    return lambda block: tests(block)[which]


def _overshadowed(block: Block) -> Tensor:
    return (block.scores.logsumexp(-1) - _top(block) > _UNDERFLOW_GAP) & block.visible.any(-1)


def _with_a_prefix(case: FmhaArgs) -> Setting:
    """No part is empty, however the keys are split."""
    queries = max(query_length(case), 1)
    return shape(queries, max(case.seq_len, queries + 64), case.batch, q_lens=None, kv_lens=None) | (
        {} if case.layout == "packed_qkv" else {"layout": case.layout}
    )


def unmasked(case: FmhaArgs) -> Setting:
    """Every row then sees a key."""
    hiding = [f for f in FEATURES if f.hides or (f.is_on(case) and "causal" in f.arguments(case, Claims()))]
    return {name: value for feature in hiding for name, value in feature.off.items()} | {
        "seq_len": max(case.seq_len, 1),
        "min_seq_len": max(case.min_seq_len, 1),
        "kv_lens": case.kv_lens and tuple(max(length, 1) for length in case.kv_lens),
    }
