"""Faults that leave NaN or zeros, which no formula can match. Each is known by the rows that it spoils."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.oracle.diagnosis.formula import Given, Tile, tiles
from fmha_harness.oracle.diagnosis.formulas.masks import TILES
from fmha_harness.oracle.diagnosis.observation import Observation

_EXP_OVERFLOW = math.log(torch.finfo(torch.float32).max)
_UNDERFLOW_GAP = 8.0
"""From about here, a weight is below the normal range of fp16."""
_MASK_FIELDS = (
    "causal sliding_or_chunked_causal bidirectional custom_mask sliding_window_size chunked_attention_size "
    "window chunk_size mask_pattern alibi"
)


class Symptom(NamedTuple):
    name: str
    text: str
    control: Callable[[FmhaArgs], FmhaArgs]
    """Takes the suspect away. The kernel must then pass."""


def symptoms(failed: list[Observation]) -> Iterator[Symptom]:
    """Those that every failed probe shows."""
    problem = failed[0].problem
    wrong = torch.cat([(errors > 1).flatten() for seen in failed for errors in seen.row_errors])
    outputs = [found.out for seen in failed for found in seen.found]
    spoilt = torch.cat([~out.isfinite().all(-1).flatten() for out in outputs])
    lost = spoilt | torch.cat([(out == 0).all(-1).flatten() for out in outputs])

    def rows(test: Callable[[Tile], Tensor]) -> Tensor:
        return torch.cat([_by_row(seen, at, test) for seen in failed for at in range(len(seen.found))])

    if torch.equal(wrong, spoilt):
        if torch.equal(spoilt, rows(lambda tile: ~tile.block.visible.any(-1))):
            yield Symptom("empty_rows_nan", "a row that sees no key gives NaN, not zeros", unmasked)
        elif any(torch.equal(spoilt, rows(_first_hidden(size))) for size in (*problem.claims.tiles, *TILES)):
            text = "a row whose first tile of keys is all hidden gives NaN, as from exp(-inf - -inf)"
            yield Symptom("hidden_tile_nan", text, unmasked)
        elif problem.softcap and _between(rows(_overflows(True)), spoilt, rows(_overflows(False))):
            text = "the softcap gives NaN where exp(2 * score / softcap) overflows"
            yield Symptom("tanh_overflows", text, lambda case: case._replace(softcap=None))
    if (wrong & lost).any() and not (wrong & ~rows(_overshadowed)).any():
        text = "the row maximum is taken before the mask, so a large hidden score wipes out the visible ones"
        yield Symptom("max_before_mask", text, unmasked)


def _by_row(seen: Observation, group: int, test: Callable[[Tile], Tensor]) -> Tensor:
    marks = torch.zeros_like(seen.row_errors[group], dtype=torch.bool)
    for tile in tiles(
        Given(seen.problem, seen.inputs, seen.inputs.batches[group]), seen.expected[group].rows
    ):
        marks[tile.block.index] = test(tile).expand(tile.block.lse.shape[:-1]).flatten(1, 2)
    return marks.flatten()


def _between(least: Tensor, rows: Tensor, most: Tensor) -> bool:
    return bool(least.any()) and not (least & ~rows).any() and not (rows & ~most).any()


def _first_hidden(size: int) -> Callable[[Tile], Tensor]:
    return lambda tile: ~tile.block.visible[..., :size].any(-1) & (tile.key_count > 0)


def _overflows(surely: bool) -> Callable[[Tile], Tensor]:
    def test(tile: Tile) -> Tensor:
        exponent = 2 * tile.block.raw / (tile.given.problem.softcap or 1)
        if surely:
            return ((exponent > _EXP_OVERFLOW * 1.05) & tile.block.visible).any(-1)
        return (exponent.abs() > _EXP_OVERFLOW / 1.05).any(-1)

    return test


def _overshadowed(tile: Tile) -> Tensor:
    block = tile.block
    visible = block.scores.where(block.visible, -math.inf).logsumexp(-1)
    return (block.scores.logsumexp(-1) - visible > _UNDERFLOW_GAP) & block.visible.any(-1)


def unmasked(case: FmhaArgs) -> FmhaArgs:
    plain = {name: case.table.defaults[name] for name in _MASK_FIELDS.split()}
    return case._replace(
        **plain,
        seq_len=max(case.seq_len, 1),
        min_seq_len=max(case.min_seq_len, 1),
        kv_lens=case.kv_lens and tuple(max(length, 1) for length in case.kv_lens),
    )
