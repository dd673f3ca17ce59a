"""Faults that leave NaN or zeros, which no formula can match. Each is known by the rows that it spoils."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.parts import Setting
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.oracle.diagnosis.formulas.masks import TILES
from fmha_harness.oracle.diagnosis.observation import Observation
from fmha_harness.oracle.reference import Block, blocks

_UNDERFLOW_GAP = 8.0
"""From about here, a weight is below the normal range of fp16."""


class Symptom(NamedTuple):
    name: str
    text: str
    control: Setting
    """Takes the suspect away. The kernel must then pass."""


def symptoms(failed: list[Observation]) -> Iterator[Symptom]:
    """Those that every failed probe shows."""
    problem = failed[0].problem
    plain = unmasked(problem.case)
    wrong = torch.cat([(errors > 1).flatten() for seen in failed for errors in seen.row_errors])
    outputs = [found.out for seen in failed for found in seen.found]
    spoilt = torch.cat([~out.isfinite().all(-1).flatten() for out in outputs])
    lost = spoilt | torch.cat([(out == 0).all(-1).flatten() for out in outputs])

    def rows(test: Callable[[Block], Tensor]) -> Tensor:
        return torch.cat([_by_row(seen, at, test) for seen in failed for at in range(len(seen.found))])

    if torch.equal(wrong, spoilt):
        if torch.equal(spoilt, rows(lambda block: ~block.visible.any(-1))):
            yield Symptom("empty_rows_nan", "a row that sees no key gives NaN, not zeros", plain)
        elif any(torch.equal(spoilt, rows(_first_hidden(size))) for size in (*problem.claims.tiles, *TILES)):
            text = "a row whose first tile of keys is all hidden gives NaN, as from exp(-inf - -inf)"
            yield Symptom("hidden_tile_nan", text, plain)
        else:
            for mistake in (m for feature in problem.features for m in feature.mistakes(problem)):
                if mistake.spoils and _between(
                    rows(_nth(mistake.spoils, 0)), spoilt, rows(_nth(mistake.spoils, 1))
                ):
                    yield Symptom(mistake.name, mistake.text, mistake.control or {})
    if (wrong & lost).any() and not (wrong & ~rows(_overshadowed)).any():
        text = "the row maximum is taken before the mask, so a large hidden score wipes out the visible ones"
        yield Symptom("max_before_mask", text, plain)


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
    visible = block.scores.where(block.visible, -math.inf).logsumexp(-1)
    return (block.scores.logsumexp(-1) - visible > _UNDERFLOW_GAP) & block.visible.any(-1)


def unmasked(case: FmhaArgs) -> Setting:
    """Every row then sees a key."""
    hiding = [f for f in FEATURES if f.hides or (f.is_on(case) and "causal" in f.arguments(case, Claims()))]
    return {name: value for feature in hiding for name, value in feature.off.items()} | {
        "seq_len": max(case.seq_len, 1),
        "min_seq_len": max(case.min_seq_len, 1),
        "kv_lens": case.kv_lens and tuple(max(length, 1) for length in case.kv_lens),
    }
