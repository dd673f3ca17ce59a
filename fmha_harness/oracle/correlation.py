"""Measures how far a row's rounding errors add up on the values at hand, where independent ones would cancel.

A rounding error is a function of the value that is rounded. So equal scores get equal errors, and an error in
q moves similar keys alike. If V is similar at those keys too, as it is for repeated tokens, the errors add.

To see how far, each rounding is done at a number of arbitrary scales, as round(g * x) / g. That gives other
errors than any one kernel makes, but the same ones for the same values. The root mean square of what they do
to the output then takes the place of the one for independent errors. The scales are fixed, so a row's bound
does not depend on the rows that are checked with it.
"""

from __future__ import annotations

import math
import random
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, against_keys, over_values
from fmha_harness.oracle.score_errors import Roundoffs, rounded_size_of_q, value_roundoff

TRIALS = 32
"""With so many, an error exceeds what their scatter predicts less than once in 10^10 times."""
_MOST_CONVERTED = 1 << 24
_LARGEST_CHANGE = 20
_PARTS = 8
"""A row's keys are cut into so many parts of equal weight, as tiles or splits might cut them."""
_CHANCE = 1.5
"""A measured scatter stays below this multiple of the true one."""


class Correlation(NamedTuple):
    noise: Tensor
    """The most that the errors add up to in each element."""
    partial_sums: Tensor
    """How much larger than the output, beyond chance, its partial sums may be in all."""
    lse: Tensor
    """The most that the errors of the scores move the LSE."""


def measure_correlation(
    problem: Problem,
    block: Block,
    roundoffs: Roundoffs,
    weight_errors: Tensor,
    underflow: Tensor | None,
    independent: Tensor,
    spread: float,
    trials: int,
) -> Correlation:
    """`weight_errors` are half-widths, and `independent` is what they give if they are independent.

    Fewer than all `trials` can only give less, so a result that passes after some needs no more.
    """
    if block.k.numel() + block.v.numel() <= _MOST_CONVERTED:  # once, and not for each trial
        block = replace(block, k=block.k.float(), v=block.v.float())
    p, out, luck = block.weights.float(), block.out.float(), random.Random(0)
    part = (block.weights.cumsum(-1) - block.weights / 2).mul_(_PARTS).long().clamp_(0, _PARTS - 1)
    u_values, u_weights = value_roundoff(problem, block), problem.arithmetic.weights.roundoff

    def moved_by(change: Tensor) -> Tensor:
        return over_values(block.dropped(change).float(), block.v)

    of_operands, of_weights = torch.zeros_like(out), torch.zeros_like(out)
    of_lse = torch.zeros_like(block.lse, dtype=torch.float32)
    for trial in range(trials):
        change, of_sum = _reweighted(
            p, block.extra_weight.float(), _change_of_scores(problem, block, roundoffs, luck)
        )
        moved = moved_by(change)
        if isinstance(u_values, Tensor) or u_values:
            rounded = _RandomRounding(
                luck, problem.format.roundoff, truncates=bool(problem.arithmetic.values)
            )
            moved += over_values(block.dropped(p * u_values).float(), block.v, rounded)
        of_operands += moved.square_()
        of_lse += of_sum.square_()

        # Weights are rounded relative to a running maximum, which may differ from one part to the next.
        starts = block.scores.new_tensor([luck.random() for _ in range(_PARTS)])[part >> trial % 4]
        errors = _sawtooth(block.scores / (u_weights * luck.uniform(1, 2)) + starts).mul_(weight_errors)
        of_weights += moved_by(errors).addcmul_(out, errors.sum(-1, keepdim=True), value=-1).square_()

    # A uniform error of half-width 1 has a mean square of 1 / 3.
    factor = spread * math.sqrt(3 / TRIALS)
    noise = of_operands.maximum(of_weights).sqrt_().mul_(factor)
    if underflow is not None:  # weights that are flushed to zero all err one way
        noise += moved_by(underflow).abs_()

    whole = over_values(block.dropped(p).float(), block.v, Tensor.abs_)
    at_worst = over_values(block.dropped(weight_errors).float(), block.v, Tensor.abs_)
    by_score = (of_weights.sqrt_() * factor - _CHANCE * independent).div_(at_worst).mul_(whole)
    by_chance = over_values(block.dropped(p).float().square(), block.v, Tensor.square_).sqrt_()
    by_place = sum(moved_by(p * (part == number)).abs_() for number in range(_PARTS)) - out.abs()
    by_place = _CHANCE * (by_place - _CHANCE * math.sqrt(_PARTS) * by_chance)
    partial_sums = by_score.fmax(by_place).nan_to_num_(0).minimum(whole - out.abs()).clamp_(min=0)
    return Correlation(noise, partial_sums, of_lse.sqrt_().mul_(factor))


def _change_of_scores(problem: Problem, block: Block, roundoffs: Roundoffs, luck: random.Random) -> Tensor:
    """From one way to round q, k and the scores."""
    arithmetic = problem.arithmetic
    truncates = any(rounding.truncates for rounding in arithmetic.operands)
    u = max(problem.format.roundoff, arithmetic.operand_roundoff)
    q = rounded_size_of_q(problem, block, roundoffs).copysign_(block.q * problem.scale)
    lost = _RandomRounding(luck, u, truncates=truncates)(q).mul_(roundoffs.q)
    change = against_keys(lost, block.k)
    if isinstance(roundoffs.k, Tensor) or roundoffs.k:
        change += against_keys(q, block.k, _RandomRounding(luck, u, truncates=truncates)) * roundoffs.k
    if arithmetic.scores or arithmetic.narrow:  # a rounded scale also changes all scores in proportion
        lost = _RandomRounding(luck, u)(block.raw + change).add_(block.raw, alpha=luck.uniform(-1, 1))
        change += lost.mul_(roundoffs.scores / 2 + arithmetic.sum_roundoff)
    if not block.steps:
        return change
    after: Tensor = block.tile.scored(block.raw + change) - block.steps[-1][2]
    return after.where(block.visible, 0).float()


def _reweighted(p: Tensor, extra_weight: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """How a `change` of the scores moves the weights and the LSE. It is exact even where that is tiny."""
    mean = torch.linalg.vecdot(change, p)[..., None]
    growth = change.sub_(mean).clamp_(max=_LARGEST_CHANGE).expm1_()
    of_sum = (
        torch.linalg.vecdot(growth, p)[..., None] + extra_weight * (-mean).clamp(max=_LARGEST_CHANGE).expm1()
    )
    return growth.sub_(of_sum).mul_(p).div_(1 + of_sum), mean + of_sum.log1p()


class _RandomRounding:
    """Gives each value times its relative error, in half-widths, from a rounding at a random scale."""

    def __init__(self, luck: random.Random, roundoff: float, *, truncates: bool = False) -> None:
        self._steps, self._start, self._truncates = luck.uniform(1, 2) / roundoff, luck.random(), truncates

    def __call__(self, values: Tensor) -> Tensor:
        errors = _sawtooth(torch.frexp(values).mantissa.double().abs_().mul_(self._steps).add_(self._start))
        if self._truncates:
            errors.sub_(1).div_(2)
        return errors.mul_(values)


def _sawtooth(steps: Tensor) -> Tensor:
    """From -1 to 1 within each step, as a rounding error goes. In fp32."""
    return (steps - steps.floor()).float().mul_(2).sub_(1)
