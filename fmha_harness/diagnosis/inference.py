"""Formulas whose terms are read from the output: any map of heads, any scale, and any gain or offset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from fmha_harness.diagnosis.formula import Formula, WorstRow, weighed, with_weights, worst_row
from fmha_harness.diagnosis.formulas.features import with_arguments
from fmha_harness.diagnosis.formulas.heads import head_map
from fmha_harness.diagnosis.observation import Observation
from fmha_harness.oracle.reference import Block, blocks

Inference = Callable[[Observation], Iterator[Formula]]
"""From what the kernel made of noise."""

_MOST_KV_HEADS = 32
_ROWS = 4
_NAMED = 3
_LEAST_CHANGE = 0.02
"""A scale that is nearer than this is as likely an inexact exp."""
_LEAST_GAIN = 0.01
"""Likewise, truncation."""


def scaled(name: str, text: str, scale: float) -> Formula:
    return Formula(name, text, lambda given: with_arguments(given, {"scale": scale}))


def _heads(noise: Observation) -> Iterator[Formula]:
    heads, kv_heads, rows = noise.problem.heads, noise.problem.kv_heads, WorstRow(noise, _ROWS)
    if not 1 < kv_heads <= _MOST_KV_HEADS:
        return
    for tensors, what in (("kv", "KV head"), ("k", "the K of KV head"), ("v", "the V of KV head")):
        misfits = [rows.misfits(head_map("", "", [source] * heads, tensors)) for source in range(kv_heads)]
        sources = torch.stack(misfits).argmin(0).tolist()
        wrong = [
            f"head {head} reads {what} {source}, not {head * kv_heads // heads}"
            for head, source in enumerate(sources)
            if source != head * kv_heads // heads
        ]
        if wrong:
            more = f"; so for {len(wrong) - _NAMED} more heads" if len(wrong) > _NAMED else ""
            yield head_map("kv_head_map", "; ".join(wrong[:_NAMED]) + more, sources, tensors)


def _scale(noise: Observation) -> Iterator[Formula]:
    right, rows = noise.problem.scale, WorstRow(noise, _ROWS)

    def misfit(power: float) -> float:
        return rows.misfit(scaled("", "", right * 2**power))

    if not math.isfinite(rows.misfit_of_right):
        return
    least, best = min((misfit(power), float(power)) for power in range(-8, 9))
    for halvings in range(1, 21):
        step = 2.0**-halvings
        least, best = min((least, best), *((misfit(power), power) for power in (best - step, best + step)))
        if halvings == 6 and least > rows.misfit_of_right / 4:
            return
    if abs(2**best - 1) > _LEAST_CHANGE:
        scale = right * 2**best
        yield scaled("wrong_scale", f"the scores are scaled by about {scale:.3g}, not by {right:.3g}", scale)


def _gain(noise: Observation) -> Iterator[Formula]:
    found, wanted = (torch.cat([x.out.flatten() for x in side]) for side in (noise.found, noise.expected))
    gain = float(found @ wanted / (wanted @ wanted))
    if min(abs(gain), abs(gain - 1)) > _LEAST_GAIN:

        def amend(block: Block) -> Block:
            return replace(with_weights(block, block.weights * abs(gain)), out=block.out * gain)

        yield Formula("output_scaled", f"the output is {gain:.3g} times what it should be", amend=amend)


def _lse_offset(noise: Observation) -> Iterator[Formula]:
    pairs = zip(noise.found, noise.expected, strict=True)
    errors = [(found.lse - wanted.lse[..., 0]).flatten() for found, wanted in pairs if found.lse is not None]
    if errors and abs(offset := float(torch.cat(errors).nanmedian())) > _LEAST_GAIN:
        text = f"the LSE of every row is too {'large' if offset > 0 else 'small'} by {abs(offset):.3g}"
        yield Formula("lse_offset", text, amend=lambda block: replace(block, lse=block.lse + offset))


def dropped_key(noise: Observation) -> Iterator[Formula]:
    """Without key j, a row's output moves by p / (1 - p) * (out - v_j). All heads of the worst row vote."""
    group, row = worst_row(noise)
    batch, found = noise.inputs.batches[group], noise.found[group].out[:, :, row : row + 1]
    keys = batch.group.keys
    misfits = found.new_zeros(keys)
    for block in blocks(noise.problem, batch, noise.expected[group].rows[row : row + 1]):
        error = found[block.index].view_as(block.out) - block.out
        odds, v = block.weights / (1 - block.weights), block.v.double()[:, :, None]
        along = (error * block.out).sum(-1, keepdim=True) - error @ v.mT
        distance = torch.cdist(block.out, v.expand(-1, -1, block.out.shape[2], -1, -1))
        misfits += ((odds * distance).square() - 2 * odds * along).nan_to_num(0).sum((0, 1, 2, 3))
    if not keys:
        return
    if (key := int(misfits.argmin())) < keys - 1 or len(noise.found) == 1:
        words = "the last key" if key == keys - 1 else f"key {key} of {keys}"
        yield Formula("key_dropped", f"{words} is left out", amend=partial(_without_key, key))
    else:
        yield Formula("key_dropped", "each sequence's last key is left out", amend=partial(_without_key, -1))


def _without_key(key: int, block: Block) -> Block:
    dropped = key if key >= 0 else len(block.tile.key) - 1
    return weighed(block, block.scores, block.visible & (block.tile.key != dropped))


INFERENCES: tuple[Inference, ...] = (_heads, _scale, _gain, _lse_offset)
