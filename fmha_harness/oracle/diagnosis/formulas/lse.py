"""Wrong log-sum-exps beside a right output."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from fmha_harness.oracle.diagnosis.formula import Formula
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block


def formulas(problem: Problem) -> Iterator[Formula]:
    if not problem.case.save_softmax:
        return
    yield _lse("lse_in_base_2", "the LSE is in base 2, not a natural log", lambda b: b.lse / math.log(2))
    yield _lse("lse_negated", "the LSE has the wrong sign", lambda block: -block.lse)
    yield _lse("lse_without_max", "the row's maximum is not added back to the LSE", _without_max)
    if problem.case.sinks:
        yield _lse("lse_without_sink", "the LSE leaves the sink out", _without_sink)


def _lse(name: str, text: str, lse: Callable[[Block], Tensor]) -> Formula:
    return Formula(name, text, amend=lambda tile: replace(tile.block, lse=lse(tile.block)))


def _without_max(block: Block) -> Tensor:
    if not block.weights.shape[-1]:
        return block.lse
    top = block.weights.amax(-1, keepdim=True).maximum(block.sink_weight)
    return (-top.log()).where(top > 0, -math.inf)


def _without_sink(block: Block) -> Tensor:
    return block.scores.where(block.visible, -math.inf).logsumexp(-1, keepdim=True)
