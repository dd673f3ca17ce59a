"""A wrong formula for attention, and the test of whether it is what a kernel computes.

It is held to the oracle's own bound, worked out for that formula's weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from fmha_harness.attention.parts import Setting
from fmha_harness.diagnosis.observation import Observation, lse_errors
from fmha_harness.diagnosis.variations import Varied
from fmha_harness.oracle.comparison import excess
from fmha_harness.oracle.expected import expect_block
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


def with_weights(block: Block, weights: Tensor) -> Block:
    """For weights that are no softmax."""
    return replace(block, weights=weights, out=over_values(weights, block.v))


def _unaltered(given: Given) -> Given:
    return given


@dataclass(frozen=True)
class Formula:
    name: str
    text: str
    alter: Callable[[Given], Given] = _unaltered
    """Before the reference."""
    amend: Callable[[Block], Block] = lambda block: block
    """After it."""
    control: Setting | None = None
    """Makes a case on which this formula is the right one, so that the kernel must pass it."""
    of_mask: bool = False
    varied: tuple[Varied, ...] = ()
    """What to change first, to tell this mistake from others that give the same numbers on a small case."""
    form: Hashable = None
    """What must stay the same from case to case, such as the size of a tile."""
    rare: bool = False
    """Whether it takes experiments to tell it from commoner mistakes. Where those fit as well, they win."""

    @property
    def key(self) -> Hashable:
        return self.name, self.form


class Fit(NamedTuple):
    worst: Tensor
    """[batch, heads, row]: how far the kernel is from the formula, over the formula's bound."""
    apart: bool
    """Whether that bound is too tight to hold the right answer as well."""


def fit(formula: Formula, seen: Observation, group: int, chosen: slice = slice(None)) -> Fit:
    """`chosen` picks among the checked rows."""
    given = formula.alter(Given(seen.problem, seen.inputs, seen.inputs.batches[group]))
    right, results = seen.expected[group], seen.found[group].of_rows(chosen)
    right_out, right_lse = right.out[:, :, chosen], right.lse[:, :, chosen]
    worst, apart = right_out.new_zeros(right_out.shape[:3]), False
    for block in map(formula.amend, blocks(given.problem, given.batch, right.rows[chosen])):
        index, found = block.index, results.at(block.index)
        wanted = expect_block(given.problem, block, [found])
        errors = excess(found.out, wanted.out, wanted.bound).amax(-1)
        worst[index] = errors.maximum(lse_errors(found, wanted.lse, wanted))
        apart = apart or bool((excess(found.out, right_out[index], wanted.bound) > 1).any())
        apart = apart or bool((lse_errors(found, right_lse[index], wanted) > 1).any())
    return Fit(worst, apart)


def matches(formula: Formula, seen: Observation) -> bool:
    return all(bool((fit(formula, seen, group).worst <= 1).all()) for group in range(len(seen.found)))


def worst_row(seen: Observation) -> tuple[int, int]:
    """Its group, and its place among the checked rows."""
    by_row = [errors.amax((0, 1)) for errors in seen.row_errors]
    group = max(range(len(by_row)), key=lambda at: float(by_row[at].max()) if len(by_row[at]) else 0)
    return group, int(by_row[group].argmax())


class WorstRow:
    """A cheap test, which most formulas fail. `rows` takes in some of those before it."""

    def __init__(self, seen: Observation, rows: int = 1) -> None:
        self._seen, (self.group, row) = seen, worst_row(seen)
        self.rows = slice(max(0, row - rows + 1), row + 1)
        self._given = Given(seen.problem, seen.inputs, seen.inputs.batches[self.group])
        self._right = list(self._blocks(self._given))
        self.misfit_of_right = self.misfit(Formula("right", ""))

    def is_explained_by(self, formula: Formula) -> bool:
        if not self.misfit(formula) < self.misfit_of_right:
            return False
        found = fit(formula, self._seen, self.group, self.rows)
        return found.apart and bool((found.worst <= 1).all())

    def misfit(self, formula: Formula) -> float:
        return float(self.misfits(formula).sum())

    def misfits(self, formula: Formula) -> Tensor:
        """For each head, the sum of the squared errors. It needs no bound."""
        plain = self._right if formula.alter is _unaltered else self._blocks(formula.alter(self._given))
        out, lse = self._seen.found[self.group]
        squares = out.new_zeros(out.shape[1])
        for block in map(formula.amend, plain):
            for found, wanted in ((out, block.out), *([] if lse is None else [(lse[..., None], block.lse)])):
                found, wanted = found[:, :, self.rows][block.index], wanted.flatten(1, 2)
                errors = (found - wanted).where(found != wanted, 0).square()
                squares[block.index[1]] += errors.nan_to_num(math.inf, math.inf).sum((0, 2, 3))
        return squares

    def _blocks(self, given: Given) -> Iterable[Block]:
        return blocks(given.problem, given.batch, self._seen.expected[self.group].rows[self.rows])
