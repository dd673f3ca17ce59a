"""The worst case of what a correct kernel may do, on any values. docs/tensors.md derives it.

No error is taken to cancel another. The terms are worked out in fp32, which is enough for a bound.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.precision.formats import FP32
from fmha_harness.attention.views import ScoreError
from fmha_harness.oracle.arithmetic import Arithmetic
from fmha_harness.oracle.bound import underflow_errors
from fmha_harness.oracle.draw import HEADROOM
from fmha_harness.oracle.problem import Problem, dtype_of
from fmha_harness.oracle.reference import Block

_NEAR_A_TIE = 2.0**-20
"""A product that a kernel forms in fp32 may fall on either side of a tie that is this near."""
_EXPONENTS = (-60, 30)
"""Keep a weight, times its error and a value, clear of fp32's slow subnormals and of its overflow."""


class Bound(NamedTuple):
    out: Tensor
    lse: Tensor
    keys_seen: Tensor


def worst_case(problem: Problem, block: Block) -> Bound:
    arithmetic, size = problem.arithmetic, block.out.abs()
    visible, p = block.visible.float(), block.weights.float()
    keys_seen, lse = visible.sum(-1, keepdim=True), block.lse.nan_to_num(neginf=0.0)
    of_lse = 4 * arithmetic.softmax.roundoff * (2 * lse.abs() + 4)
    if not p.shape[-1]:
        return Bound(torch.zeros_like(size), of_lse, keys_seen)
    error = _score_errors(problem, block, p)
    own = error.own.add_((of_lse + 4 * arithmetic.softmax.roundoff * error.size).float())

    # Only differences of scores matter. Measured from a key that has most of the weight, its own is zero.
    top, leader = p.max(-1, keepdim=True)
    lead = own.gather(-1, leader) * (top > 0.5)
    own.add_(lead).scatter_add_(-1, leader, -2 * lead)
    shift = error.common + lead + of_lse

    # p * expm1(own), in a form that holds for a weight that is too small for fp32 and an error that is not.
    largest = (block.scores - lse).float().add_(own).clamp_(*_EXPONENTS).exp_().mul_(visible)
    errors = own.clamp_(max=1).mul_(largest)
    of_scores = errors.sum(-1, keepdim=True) + block.extra_weight * shift.clamp(max=_EXPONENTS[1]).expm1()

    relative = arithmetic.weight_roundoff + (keys_seen + 4) * arithmetic.accumulator.roundoff
    errors.addcmul_(largest, relative + arithmetic.partials)
    lost = relative
    if arithmetic.weights.tiny > FP32.tiny:
        underflow = underflow_errors(arithmetic, replace(block, weights=p)).div_(HEADROOM)
        errors += underflow
        lost = lost + underflow.sum(-1, keepdim=True)

    numerator = _times(errors, block.v.float().abs())
    noise = numerator + size * (of_scores + lost * (1 + of_scores))
    noise *= (1 + of_scores) / (1 - lost).clamp(min=1e-3)  # the denominator may be that much smaller
    subnormals = arithmetic.output.tiny * (1 + bool(arithmetic.partials) + bool(arithmetic.decoding))
    out = HEADROOM * (noise + (size + noise) * arithmetic.output.roundoff + subnormals)
    sums = HEADROOM * (shift + of_scores.log1p() - (1 - lost).clamp(min=1e-3).log())
    return Bound(out * (keys_seen > 0), sums, keys_seen)


def _score_errors(problem: Problem, block: Block, p: Tensor) -> ScoreError:
    arithmetic, q, k = problem.arithmetic, block.q * problem.scale, block.k.float()
    roundings = sum(feature.operand_roundings(False) for feature in block.tile.features)
    unknown = roundings * problem.format.roundoff + 2 * arithmetic.decoding
    factors = (1.0, math.log2(math.e)) if arithmetic.query.bits < 32 else ()
    if unknown:  # what the kernel multiplies by the scale is then not quite our q
        unknown, factors = unknown + arithmetic.query.roundoff, ()
    unknown += arithmetic.operands

    slack = q.abs() * (unknown + (problem.d + 8) * arithmetic.accumulator.roundoff)
    known, common = None, p.new_zeros(())
    for factor in factors:
        residue, doubt = _rounding(q, factor, arithmetic)
        slack += doubt
        if residue.any():
            moved = _times(residue.float(), k.mT)
            mean = torch.linalg.vecdot(moved, p)[..., None]
            moved.sub_(mean).abs_()
            known = moved if known is None else torch.maximum(known, moved, out=known)
            common = common.maximum(mean.abs())
    k_size = k.abs()
    if unknown:  # a factor that is rounded may be subnormal
        slack += problem.format.tiny * (q != 0)
        k_size.clamp_(min=problem.format.tiny / problem.format.roundoff)
    own = _times(slack.float(), k_size.mT)
    if known is not None:
        own += known
    if narrow := max(arithmetic.scores, arithmetic.softmax.roundoff * (arithmetic.softmax.bits < 32)):
        own.add_(block.raw.float().abs_(), alpha=2 * narrow)  # before the scale and after it

    error = ScoreError(own, common, p.new_ones(()), p.new_zeros(()), arithmetic.tanh)
    each_step = 4 * arithmetic.softmax.roundoff + 3 * arithmetic.scores * (not arithmetic.truncation)
    for feature, before, after in block.steps:
        feature.widen(error, before, block.tile)
        error.own.add_(after.float().abs_(), alpha=each_step)
    if block.steps:  # a hidden score may be infinite
        error.own = error.own.float().nan_to_num_(0.0, 0.0)
    return error


def _rounding(q: Tensor, factor: float, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """What rounding `q * factor` to nearest adds to q, and how far that is uncertain."""
    format = arithmetic.query
    low, high = (
        (q * (factor * nudge)).clamp(-format.largest, format.largest).to(dtype_of(format)).double() / factor
        for nudge in (1 - _NEAR_A_TIE, 1 + _NEAR_A_TIE)
    )
    in_range = q.abs() * factor < format.largest  # beyond that, a kernel that rounds it gives no number
    return ((low + high) / 2 - q) * in_range, (high - low).abs_() / 2


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """For all the heads of a group at once."""
    return torch.unflatten(rows.flatten(2, 3) @ matrix, 2, rows.shape[2:4])
