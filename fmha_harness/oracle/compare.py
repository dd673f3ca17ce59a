"""Turns a comparison into a fault with a message, and makes the checks that are not element by element."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fmha_harness.oracle.bound import spread
from fmha_harness.oracle.comparison import Comparison, Output, comparisons
from fmha_harness.oracle.draw import spreads_weights
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.problem import Problem

_SHOWN = 4
_NO_WEIGHT = 2.0**-20

Locate = Callable[[list[int]], str]


class ZerosTest(NamedTuple):
    """Counts of rows. One in which zeros would pass, though they are wrong, is not verified."""

    with_values: int = 0
    unverified: int = 0

    def plus(self, problem: Problem, wanted: Expected) -> ZerosTest:
        size = wanted.out.abs().nan_to_num_(0)
        # Zeros are right for a result that underflows, and where an extra logit has all the weight.
        has_values = (size.amax(-1) > 4 * problem.arithmetic.output.tiny) & (
            wanted.concentration[..., 0] > _NO_WEIGHT**2
        )
        is_unverified = has_values & ((size - wanted.bound).amax(-1) <= 0)
        return ZerosTest(self.with_values + int(has_values.sum()), self.unverified + int(is_unverified.sum()))

    @property
    def is_decisive(self) -> bool:
        """A few rows may be near zero by chance."""
        return self.unverified <= min(self.with_values // 16, max(4, self.with_values // 100))


def compare(problem: Problem, group: int, found: Output, wanted: Expected, evidence: Evidence) -> None:
    """Raises `Fault` if an element of the group's checked rows is wrong."""
    for comparison in comparisons(found, wanted):
        require_within(comparison, evidence, partial(_place, problem, group, wanted))


def _place(problem: Problem, group: int, wanted: Expected, index: list[int]) -> str:
    sequence, head, row, channel = index
    (_, queries, keys), seen = problem.groups[group], int(wanted.keys_seen[sequence, head, row])
    return (
        f"sequence {problem.first_sequence(group) + sequence}, head {head}, row {int(wanted.rows[row])} "
        f"of {queries} (it sees {seen} of {keys} keys), channel {channel}"
    )


def require_within(comparison: Comparison, evidence: Evidence, place: Locate) -> None:
    what, found, wanted, limit, ratio, margin, note = comparison
    evidence.tested += 0 if note else ratio.numel()
    evidence.margin = max(evidence.margin, margin)
    if margin <= 1:
        return
    failed = int((ratio > 1).sum())
    evidence.failed += failed
    evidence.infs += int((found.isinf() & (ratio > 1)).sum())
    lines = []
    for flat in ratio.flatten().sort(descending=True, stable=True).indices[: min(failed, _SHOWN)]:
        index = tuple(int(i) for i in np.unravel_index(int(flat), ratio.shape))
        lines.append(
            f"{what} at {place(list(index))} is {float(found[index]):.6g}, "
            f"but should be {float(wanted[index]):.6g} +- {float(limit[index]):.2g}"
        )
    kind = what.lower() if what != "output" else "value" if found[ratio > 1].isfinite().all() else "nan"
    message = f"{failed} of {ratio.numel()} elements are wrong; {lines[0]}"
    raise Fault(kind, f"{note}: {message}" if note else message, lines[1:])


def check_range(problem: Problem, group: int, out: Tensor, v: Tensor) -> None:
    """Rows without a reference must at least be averages of V."""
    largest = max(abs(float(end)) for end in v.aminmax()) if v.numel() else 0.0
    for end in out.aminmax():
        if not abs(float(end)) <= 2 * largest / problem.keep_rate:
            raise Fault(
                "nan",
                f"the output of sequence {problem.first_sequence(group)} holds {float(end):.6g}, "
                f"but no value of V is beyond +-{largest:.6g}",
            )


def check_bias(problem: Problem, found: Tensor, wanted: Expected, evidence: Evidence) -> None:
    """Rounding to nearest has no mean. Truncation has one of 0.7 roundoffs, inside an element's bound.

    The test needs the inputs of the probe `same_sign`, whose rows and channels round independently.
    """
    arithmetic = problem.arithmetic
    if not spreads_weights(problem):
        return
    live = wanted.keys_seen > 0
    rows, heads = int(live.sum()), int(live.view(len(found), problem.kv_heads, -1).any(2).sum())
    if not rows:
        return
    distinct_rows = min(rows, heads * 2 ** min(problem.d - 1, 30))
    u_weights = (
        arithmetic.weights.roundoff + arithmetic.operand_roundoff + (arithmetic.tanh + arithmetic.scores) / 2
    )
    allowed = (
        arithmetic.truncation
        + float(wanted.drift[live].mean())
        + spread(1)
        * (
            (arithmetic.output.roundoff + arithmetic.partials) / math.sqrt(heads * problem.dv)
            + u_weights * math.sqrt(float(wanted.concentration[live].mean()) / distinct_rows)
            + 4 * arithmetic.sum_roundoff
        )
    )
    if arithmetic.decoding:  # V has few distinct values, and a coarse grid has a second-order bias
        allowed += 2 * arithmetic.decoding + arithmetic.weights.roundoff**2
    relative = ((found - wanted.out) / wanted.out).where(wanted.out != 0, 0)
    for errors, words in ((relative, ("away from", "towards")), (relative * wanted.out.sign(), None)):
        mean = float(errors.sum()) / (rows * problem.dv)
        evidence.margin = max(evidence.margin, abs(mean) / allowed)
        if abs(mean) > allowed:
            direction = f"{words[mean < 0]} zero" if words else ("upwards", "downwards")[mean < 0]
            raise Fault(
                "bias",
                f"the output is biased {direction}: its mean relative error is {abs(mean):.2g}, "
                f"but rounding to nearest stays below {allowed:.2g}",
            )
