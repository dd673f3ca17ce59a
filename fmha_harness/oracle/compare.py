"""Holds a kernel's output against the expected values. Each check raises `Fault`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fmha_harness.oracle.bound import spread
from fmha_harness.oracle.draw import spreads_weights
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.finding import Evidence, Fault
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.problem import Problem

_SHOWN = 4

Locate = Callable[[list[int]], str]


class Output(NamedTuple):
    """For one group: [batch, heads, queries, dv] and [batch, heads, queries]."""

    out: Tensor
    lse: Tensor | None

    def part(self, sequence: int) -> Output:
        return Output(self.out[sequence, None], None if self.lse is None else self.lse[sequence, None])


def compare(
    problem: Problem, inputs: Inputs, outputs: list[Output], expected: list[Expected], evidence: Evidence
) -> None:
    first = 0
    for group, batch, output, wanted in zip(problem.groups, inputs.batches, outputs, expected, strict=True):
        if group.queries:
            place = _Place(first, group.queries, group.keys, wanted)
            sampled = len(wanted.rows) < group.queries
            found = (output.out[:, :, wanted.rows] if sampled else output.out).double()
            judge("output", found, wanted.out, wanted.bound, evidence, place)
            if inputs.probe.coded and problem.case.epsilon != 0:
                _check_one_denominator(found, wanted, evidence, place)
            if not evidence.decisive:
                evidence.decisive = bool((wanted.out.abs() > wanted.bound).any())
                evidence.has_values |= bool(wanted.out.nan_to_num(0).any())
                evidence.all_zero &= not (evidence.has_values or problem.claims.declares("empty_rows"))
            if sampled and batch.nan_rows is None:
                _check_range(output.out, batch.v, problem.keep_rate, place)
            if output.lse is not None:
                _check_lse(output.lse[:, :, wanted.rows, None].double(), wanted, evidence, place)
            if inputs.probe.tests_bias and batch.kept is None:  # dropout's factor may itself be rounded
                _check_bias(problem, found, wanted, evidence)
        first += group.sequences


@dataclass(frozen=True)
class _Place:
    """Turns an index into words."""

    first_sequence: int
    queries: int
    keys: int
    expected: Expected

    def __call__(self, index: list[int]) -> str:
        sequence, head, row, channel = index
        seen = int(self.expected.keys_seen[sequence, head, row])
        return (
            f"sequence {self.first_sequence + sequence}, head {head}, row {int(self.expected.rows[row])} "
            f"of {self.queries} (it sees {seen} of {self.keys} keys), channel {channel}"
        )


def excess(found: Tensor, wanted: Tensor, limit: Tensor) -> Tensor:
    """Each error over its bound: 0 where the two are alike, also as NaN or infinity, and never NaN."""
    ratio = (found - wanted).abs_().div_(limit)
    if math.isfinite(ratio.sum()):  # as it mostly is, and the rest costs more than all of this
        return ratio
    ratio.nan_to_num_(nan=math.inf, posinf=math.inf)
    return ratio.masked_fill_((found == wanted) | (found.isnan() & wanted.isnan()), 0)


def judge(what: str, found: Tensor, wanted: Tensor, limit: Tensor, evidence: Evidence, place: Locate) -> None:
    ratio = excess(found, wanted, limit)
    worst = float(ratio.max())
    evidence.tested += ratio.numel()
    evidence.margin = max(evidence.margin, worst)
    if worst <= 1:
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
    raise Fault(kind, f"{failed} of {ratio.numel()} elements are wrong; {lines[0]}", lines[1:])


def _check_one_denominator(found: Tensor, wanted: Expected, evidence: Evidence, place: _Place) -> None:
    """Half of a coded probe's bound is for the denominator. One value of it must fit the whole row."""
    shared = wanted.denominator.where(wanted.denominator < 0.25, 0)
    own = (wanted.bound - shared * wanted.out.abs()) * (1 + 2 * shared)
    gain, slack = (found - wanted.out) / wanted.out, own / wanted.out.abs()
    least = (gain - slack).nan_to_num(-math.inf, -math.inf).amax(-1, keepdim=True)
    most = (gain + slack).nan_to_num(math.inf, None, math.inf).amin(-1, keepdim=True)
    reach = shared / (1 - shared)
    middle = ((least.maximum(-reach) + most.minimum(reach)) / 2).clamp(-reach, reach)
    apart = Evidence()  # these elements are counted already, and a fitted value has no margin to speak of
    try:
        judge("output", found, wanted.out * (1 + middle), own, apart, place)
    except Fault as fault:
        evidence.failed, evidence.margin = apart.failed, apart.margin
        raise Fault("value", f"no one denominator fits a whole row: {fault}", fault.details) from None


def _check_lse(found: Tensor, wanted: Expected, evidence: Evidence, place: _Place) -> None:
    # An empty row's LSE is -inf, or its extra logit: the contract can be read either way.
    found = found.where((wanted.keys_seen > 0) | (found != -math.inf), wanted.lse)
    judge("LSE", found, wanted.lse, wanted.lse_bound, evidence, place)


def _check_range(out: Tensor, v: Tensor, keep_rate: float, place: _Place) -> None:
    """Rows without a reference must at least be averages of V."""
    largest = max(abs(float(end)) for end in v.aminmax()) if v.numel() else 0.0
    for end in out.aminmax():
        if not abs(float(end)) <= 2 * largest / keep_rate:
            raise Fault(
                "nan",
                f"the output of sequence {place.first_sequence} holds {float(end):.6g}, "
                f"but no value of V is beyond +-{largest:.6g}",
            )


def _check_bias(problem: Problem, found: Tensor, wanted: Expected, evidence: Evidence) -> None:
    """Rounding to nearest has no mean. Truncation has one of 0.7 roundoffs, inside an element's bound."""
    arithmetic = problem.arithmetic
    if not spreads_weights(problem):
        return
    live = wanted.keys_seen > 0
    rows, heads = int(live.sum()), int(live.view(len(found), problem.kv_heads, -1).any(2).sum())
    if not rows:
        return
    distinct_rows = min(rows, heads * 2 ** min(problem.d - 1, 30))
    u_weights = arithmetic.weights.roundoff + (arithmetic.tanh + arithmetic.scores + arithmetic.operands) / 2
    allowed = (
        arithmetic.truncation
        + float(wanted.drift[live].mean())
        + spread(1)
        * (
            (arithmetic.output.roundoff + arithmetic.partials) / math.sqrt(heads * problem.dv)
            + u_weights * math.sqrt(float(wanted.concentration[live].mean()) / distinct_rows)
            + 4 * max(arithmetic.accumulator.roundoff, arithmetic.softmax.roundoff)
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
