"""A wrong formula for attention, and the test of whether it is what a kernel computes.

It is held to the oracle's own bound, worked out for that formula's weights.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from fmha_harness.attention.parts import Setting
from fmha_harness.oracle.bound import bound
from fmha_harness.oracle.compare import Output, excess
from fmha_harness.oracle.diagnosis.observation import Observation, lse_excess
from fmha_harness.oracle.diagnosis.variations import Variation
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, blocks, over_values, softmax


class Given(NamedTuple):
    """What the reference works from, for one group of sequences."""

    problem: Problem
    inputs: Inputs
    batch: Batch


def weighed(block: Block, scores: Tensor, visible: Tensor, *, zero_keys: int = 0) -> Block:
    """The block under other scores. `zero_keys` more keys have a score of 0 and no value."""
    extra = block.tile.extra_logit().logaddexp(scores.new_tensor(zero_keys).log())
    weights, extra_weight, lse = softmax(scores, visible, extra)
    out = over_values(weights, block.v)
    return replace(
        block, scores=scores, visible=visible, weights=weights, extra_weight=extra_weight, lse=lse, out=out
    )


@dataclass(frozen=True)
class Formula:
    name: str
    text: str
    alter: Callable[[Given], Given] = lambda given: given
    """Before the reference."""
    amend: Callable[[Block], Block] = lambda block: block
    """After it."""
    control: Setting | None = None
    """Makes a case on which this formula is the right one, so that the kernel must pass it."""
    of_mask: bool = False
    varied: tuple[Variation, ...] = ()
    """What must be changed to tell this mistake from others that give the same numbers on a small case."""


class Fit(NamedTuple):
    worst: Tensor
    """[batch, heads, row]: how far the kernel is from the formula, over the formula's bound."""
    apart: bool
    """Whether that bound is too tight to hold the right answer as well."""
    squares: float


def fit(formula: Formula, seen: Observation, group: int, chosen: slice = slice(None)) -> Fit:
    """`chosen` picks among the checked rows."""
    given = formula.alter(Given(seen.problem, seen.inputs, seen.inputs.batches[group]))
    wanted, (out, lse) = seen.expected[group], seen.found[group]
    elements = sum(part.out.numel() for part in seen.expected)
    out, right, right_lse = (whole[:, :, chosen] for whole in (out, wanted.out, wanted.lse))
    worst, apart, squares = out.new_zeros(out.shape[:3]), False, 0.0
    for block in map(formula.amend, blocks(given.problem, given.batch, wanted.rows[chosen])):
        index = block.index
        limits = bound(*given, block, elements)
        parts = (block.out, limits.out, block.lse, limits.lse, ~block.visible.any(-1, keepdim=True))
        result, limit, *sums = (part.expand(*block.lse.shape[:-1], -1).flatten(1, 2) for part in parts)
        found = Output(out[index], None if lse is None else lse[:, :, chosen][index])
        worst[index] = excess(found.out, result, limit).amax(-1).maximum(lse_excess(found, *sums))
        apart = apart or bool((excess(found.out, right[index], limit) > 1).any())
        apart = apart or bool((lse_excess(found, right_lse[index], *sums[1:]) > 1).any())
        squares += float((found.out - result).square().sum())
    return Fit(worst, apart, squares)


def matches(formula: Formula, seen: Observation) -> bool:
    return all(bool((fit(formula, seen, group).worst <= 1).all()) for group in range(len(seen.found)))


def worst_row(seen: Observation) -> tuple[int, int]:
    """Its group, and its place among the checked rows."""
    by_row = [errors.amax((0, 1)) for errors in seen.row_errors]
    group = max(range(len(by_row)), key=lambda at: float(by_row[at].max()) if len(by_row[at]) else 0)
    return group, int(by_row[group].argmax())


def accounts_for_worst_row(formula: Formula, seen: Observation) -> bool:
    """A cheap test, which most formulas fail."""
    group, row = worst_row(seen)
    found = fit(formula, seen, group, slice(row, row + 1))
    return found.apart and bool((found.worst <= 1).all())
