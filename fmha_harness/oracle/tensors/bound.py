"""The worst case of what a correct kernel may do, on any values.

No error is taken to cancel another. The terms are worked out in fp32, which is enough for a bound. In the
notation of oracle/bound.py:

    e_j      = p_j * (expm1(A_j) + u + (n + 4) u32) + underflow_j
    |error| <= 1.25 * (G * sum_j e_j (|v_j| + |o|) + u |o|)

G, just above 1, is for a denominator that has shrunk by as much. A_j bounds the error of score j, measured
from the key that has most of the weight, if one has. It is the sum of:

- (d + 8) u32 * sum_c |scale q_c k_jc|, for an fp32 dot product in any order.
- |r.k_j - sum_i p_i r.k_i|, for rounding scale * q, or that times log2 e. The residue r is computed for both,
  not bounded, so a channel that all keys share costs nothing. Near a tie, both roundings count. This term is
  left out for as long as the margin stays below 0.8 without it, which saves time and changes no verdict.
- u * sum_c |scale q_c k_jc| for each rounding that is not known: of operands that are rotated, decoded, or
  under `split_scale` or `tf32`.
- Multiples of the score and of the LSE, for fp32 steps, the features' own terms, and `narrow_scores`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.precision.formats import FP32
from fmha_harness.attention.views import ScoreError
from fmha_harness.oracle.bound import underflow_errors
from fmha_harness.oracle.draw import HEADROOM
from fmha_harness.oracle.problem import Problem, dtype_of
from fmha_harness.oracle.reference import Block

_NEAR_A_TIE = 2.0**-20
"""A product that a kernel forms in fp32 may fall on either side of a tie that is this near."""
_LARGEST_EXPONENT = 20
"""Far past any use, and clear of fp32's overflow."""


class Bound(NamedTuple):
    out: Tensor
    lse: Tensor
    keys_seen: Tensor


def worst_case(problem: Problem, block: Block, *, rounds_q: bool) -> Bound:
    """Without `rounds_q`, it is the tighter and cheaper bound of a kernel that leaves `scale * q` in fp32."""
    arithmetic, size, p = problem.arithmetic, block.out.float().abs_(), block.weights.float()
    keys_seen, lse = block.visible.float().sum(-1, keepdim=True), block.lse.nan_to_num(neginf=0.0)
    of_lse = (lse.abs() + 2) * (8 * arithmetic.softmax.roundoff)
    if not p.shape[-1]:
        return Bound(size, of_lse, keys_seen)
    error = _score_errors(problem, block, p, rounds_q)
    own = error.own.add_((of_lse + 4 * arithmetic.softmax.roundoff * error.size).float())
    shift = error.common + of_lse
    if p.amax() > 0.5:
        # Only differences of scores matter. Measured from a key that has most of the weight, its own is zero.
        leading = p.round().mul_(own)
        lead = leading.sum(-1, keepdim=True)
        own.sub_(leading, alpha=2).add_(lead)
        shift = shift + lead

    # Each weight may move by p * expm1(own).
    if own.amax() <= 1:
        errors = own.addcmul_(own, own).mul_(p)
    else:  # a weight that is too small for fp32 may have an error that is not
        largest = (block.scores - lse).float().add_(own).clamp_(max=_LARGEST_EXPONENT).exp_()
        errors = own.clamp_(max=1).mul_(largest).where(block.visible, 0)
    of_extra = block.extra_weight * shift.clamp(max=_LARGEST_EXPONENT).expm1()
    of_scores = errors.sum(-1, keepdim=True) + of_extra

    lost = arithmetic.weight_roundoff + (keys_seen + 4) * arithmetic.accumulator.roundoff
    relative = lost + arithmetic.partials
    errors.addcmul_(p, relative)
    if arithmetic.weights.tiny > FP32.tiny:
        if arithmetic.weights.bits == 8:
            underflow = underflow_errors(arithmetic, replace(block, weights=p)).div_(HEADROOM)
        else:
            underflow = p.clamp_(max=arithmetic.weights.tiny)
        errors += underflow
        lost = lost + underflow.sum(-1, keepdim=True)

    kept = (1 - lost).clamp(min=1e-3)
    gain = (1 + of_scores) / kept * (1 + relative)  # the denominator may be that much smaller
    gain = (gain * (HEADROOM * (1 + arithmetic.output.roundoff))).float()
    of_size = gain * (of_scores + lost).float() + HEADROOM * arithmetic.output.roundoff
    subnormals = (
        HEADROOM * arithmetic.output.tiny * (1 + bool(arithmetic.partials) + bool(arithmetic.decoding))
    )
    out = _times(errors, block.v.abs().float()).mul_(gain).addcmul_(size, of_size)
    out += subnormals * (keys_seen > 0)
    return Bound(out, HEADROOM * (shift + of_scores.log1p() - kept.log()), keys_seen)


def _score_errors(problem: Problem, block: Block, p: Tensor, rounds_q: bool) -> ScoreError:
    arithmetic, q, k = problem.arithmetic, block.q.float(), block.k.float()
    roundings = sum(feature.operand_roundings(False) for feature in block.tile.features)
    unknown = roundings * problem.format.roundoff + 2 * arithmetic.decoding
    factors = (
        (problem.scale, problem.scale * math.log2(math.e)) if rounds_q and arithmetic.query.bits < 32 else ()
    )
    if unknown:  # what the kernel multiplies by the scale is then not quite our q
        unknown, factors = unknown + arithmetic.query.roundoff, ()
    unknown += arithmetic.operands

    slack = q.abs().mul_(abs(problem.scale) * (unknown + (problem.d + 8) * arithmetic.accumulator.roundoff))
    if arithmetic.query.tiny > FP32.tiny:  # a factor that is rounded may be subnormal
        slack += arithmetic.query.tiny
    known, common = None, p.new_zeros(())
    for factor in factors:
        if math.frexp(abs(factor))[0] in (0, 0.5):
            continue
        residue, doubt = _rounding(q * factor, dtype_of(arithmetic.query))
        slack += doubt
        moved = _times(residue.mul_(problem.scale / factor), k.mT)
        mean = torch.linalg.vecdot(moved, p)[..., None]
        moved.sub_(mean).abs_()
        known = moved if known is None else torch.maximum(known, moved, out=known)
        common = common.maximum(mean.abs())
    k_size = k.abs()
    if unknown:
        k_size.clamp_(min=problem.format.tiny / problem.format.roundoff)
    own = _times(slack, k_size.mT)
    if known is not None:
        own += known
    if narrow := max(arithmetic.scores, arithmetic.softmax.roundoff * (arithmetic.softmax.bits < 32)):
        own.add_(block.raw.float().abs_(), alpha=2 * narrow)  # before the scale and after it

    error = ScoreError(own, common, p.new_ones(()), p.new_zeros(()), arithmetic.tanh)
    each_step = 4 * arithmetic.softmax.roundoff + 3 * arithmetic.scores * (problem.format.bits < 32)
    for feature, before, after in block.steps:
        feature.widen(error, before, block.tile)
        error.own.add_(after.float().abs_(), alpha=each_step)
    if block.steps:  # a hidden score may be infinite
        error.own = error.own.float().nan_to_num_(0.0, 0.0)
    return error


def _rounding(exact: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What rounding to nearest adds, and how far that is uncertain. A kernel that overflows gets nothing."""
    low, high = ((exact * nudge).to(dtype).float() for nudge in (1 - _NEAR_A_TIE, 1 + _NEAR_A_TIE))
    doubt = high.sub_(low).abs_().nan_to_num_(0.0, 0.0)
    return low.sub_(exact).nan_to_num_(0.0, 0.0, 0.0), doubt


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    """For all the heads of a group at once."""
    return torch.unflatten(rows.flatten(2, 3) @ matrix, 2, rows.shape[2:4])
