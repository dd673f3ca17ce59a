"""Formulas whose terms are read from the output: any map of heads, and any scale."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from fmha_harness.oracle.diagnosis.formula import Formula, fit, worst_row
from fmha_harness.oracle.diagnosis.formulas.features import with_arguments
from fmha_harness.oracle.diagnosis.formulas.indexing import head_map
from fmha_harness.oracle.diagnosis.observation import Observation

_MOST_KV_HEADS = 32
_ROWS = 4
_NAMED = 3
_LEAST_CHANGE = 0.02
"""A scale that is nearer than this is as likely an inexact exp."""


def inferred_formulas(noise: Observation) -> Iterator[Formula]:
    group, row = worst_row(noise)
    rows = slice(max(0, row - _ROWS + 1), row + 1)
    yield from _heads(noise, group, rows)
    yield from _scale(noise, group, rows)


def scaled(name: str, text: str, scale: float) -> Formula:
    return Formula(name, text, lambda given: with_arguments(given, {"scale": scale}))


def _heads(noise: Observation, group: int, rows: slice) -> Iterator[Formula]:
    heads, kv_heads = noise.problem.heads, noise.problem.kv_heads
    if not 1 < kv_heads <= _MOST_KV_HEADS:
        return
    fits = [fit(head_map("", "", [source] * heads), noise, group, rows) for source in range(kv_heads)]
    sources = torch.stack([found.worst.amax((0, 2)) for found in fits]).argmin(0).tolist()
    wrong = [
        f"head {head} reads KV head {source}, not {head * kv_heads // heads}"
        for head, source in enumerate(sources)
        if source != head * kv_heads // heads
    ]
    if wrong:
        more = f"; so for {len(wrong) - _NAMED} more heads" * (len(wrong) > _NAMED)
        yield head_map("kv_head_map", "; ".join(wrong[:_NAMED]) + more, sources)


def _scale(noise: Observation, group: int, rows: slice) -> Iterator[Formula]:
    right = noise.problem.scale

    def misfit(power: float) -> float:
        return fit(scaled("", "", right * 2**power), noise, group, rows).squares

    if not math.isfinite(start := misfit(0)):
        return
    least, best = min((misfit(power), float(power)) for power in range(-8, 9))
    for halvings in range(1, 21):
        step = 2.0**-halvings
        least, best = min((least, best), *((misfit(power), power) for power in (best - step, best + step)))
        if halvings == 6 and least > start / 4:
            return
    if abs(2**best - 1) > _LEAST_CHANGE:
        scale = right * 2**best
        yield scaled("wrong_scale", f"the scores are scaled by about {scale:.3g}, not by {right:.3g}", scale)
