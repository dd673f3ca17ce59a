"""How far a correct kernel's scores may be from the exact ones: the term A_j of oracle/bound.py.

A score is a sum of products q_c k_jc. With s_j = sqrt(sum_c (scale q_c k_jc)^2), its error has the half-width

    (u_q + u_k + u_dot) * s_j + (u_dot + u_s) * |score| + the softmax's own steps

u_q is for rounding scale * q, or that times log2(e). u_k is for rotating, decoding or cutting k. u_dot is for
the dot product, and u_s for scores that are rounded to 16 bits. Each is what that rounding does to the row at
hand, so it nearly vanishes where the row is exact. A sum of t products is off by at most sqrt(t) half-widths.
Where the products are large, the rounding of q is worked out, which gives a far smaller limit than that.
Each feature carries the error through its own step (`Feature.widen`).

Softmax ignores what all scores of a row share. So where a channel of K is large in every key, s_j is measured
from that level, and the rest is a common error, which only the LSE and an extra logit feel.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.allowances import LOG2_E, Rounding
from fmha_harness.attention.formats import FP32
from fmha_harness.attention.parts import Arguments
from fmha_harness.attention.views import ScoreError
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, against_keys
from fmha_harness.oracle.rounding import HEADROOM, relative_error, relative_errors, roundoff_by_row

NARROW_STEP = 8
"""Tensor cores add this many products exactly before they round to a 16-bit accumulator."""
_SAMPLED_KEYS = 16
_LARGE_PRODUCTS = 2.0
"""Of s_j, which is 1 for normal noise under the usual scale."""
_NEAR_A_TIE = 2.0**-20
"""A product that a kernel forms in fp32 may fall on either side of a tie that is this near."""


class Roundoffs(NamedTuple):
    """Relative errors. A tensor has one for each row or, in `k`, for each key."""

    q: Tensor | float
    k: Tensor | float
    scores: Tensor | float


class ScoreErrors(NamedTuple):
    """In fp32, which has the range for these, and digits to spare."""

    half_width: Tensor
    """Of each score's own error."""
    largest: Tensor
    """The most that it can be."""
    common: Tensor
    """For each row, the most that all its scores may move together."""
    reach: Tensor
    """For each row, how many half-widths an error stays within if the products' errors are independent."""


def feature_roundoff(problem: Problem, arguments: Arguments) -> float:
    """Of each of q and k, from features that compute new values for them."""
    features = (feature for feature in problem.features if feature.key in arguments)
    return sum(feature.operand_roundings(arguments) for feature in features) * problem.format.roundoff


def largest_roundoffs(problem: Problem, block: Block) -> Roundoffs:
    """Those that hold for any values."""
    arithmetic = problem.arithmetic
    both = feature_roundoff(problem, block.tile.arguments) + arithmetic.operand_roundoff
    of_q = both + arithmetic.query.roundoff + (arithmetic.decoding if arithmetic.weights.bits == 8 else 0)
    # Cuts have one sign, so they also shrink a score as a whole.
    shrinking = sum(2 * rounding.largest for rounding in arithmetic.operands if rounding.truncates)
    return Roundoffs(of_q, both + arithmetic.decoding, 2 * arithmetic.scores + shrinking)


def actual_roundoffs(problem: Problem, block: Block) -> Roundoffs:
    """Those of this block's values."""
    arithmetic = problem.arithmetic
    if arithmetic.decoding or feature_roundoff(problem, block.tile.arguments):
        return largest_roundoffs(problem, block)  # the kernel starts from values that are not quite ours
    of_q = torch.full_like(block.q[..., :1], FP32.roundoff, dtype=torch.float32)
    for rounding in arithmetic.roundings_of_q(problem.scale):
        of_q += roundoff_by_row(block.q, rounding)
    of_k = sum(_by_key(block.k, rounding) for rounding in arithmetic.operands)
    return Roundoffs(of_q, of_k, _narrow_scores(problem, block, of_q + of_k) if arithmetic.scores else 0.0)


def backward_roundoffs(problem: Problem, block: Block) -> Roundoffs:
    """Those of this block's values, in a pass that may scale and round K in place of Q."""
    actual = actual_roundoffs(problem, block)
    roundings = problem.arithmetic.roundings_of_q(problem.scale)
    return actual._replace(k=sum(_by_key(block.k, rounding) for rounding in roundings))


def _by_key(tensor: Tensor, rounding: Rounding) -> Tensor:
    """From [batch, KV head, key, dim] to [batch, KV head, 1, 1, key], in parts to bound the memory."""
    step = max(1, (1 << 18) // (math.prod(tensor.shape[:2]) * tensor.shape[3]))
    return torch.cat([roundoff_by_row(part, rounding) for part in tensor.split(step, 2)], 2).mT[:, :, None]


def value_roundoff(problem: Problem, block: Block) -> Tensor | float:
    """Of each key's row of V. It acts as one more error in that key's weight."""
    arithmetic = problem.arithmetic
    return arithmetic.decoding + sum(_by_key(block.v, rounding) for rounding in arithmetic.values)


def _narrow_scores(problem: Problem, block: Block, operands: Tensor) -> Tensor | float:
    """A kernel may round q.k, its factors, the scaled score, and that less the row's maximum."""
    u, scale = problem.arithmetic.scores, problem.scale
    moved = operands.amax(-1, keepdim=True)
    if not scale or moved.min() > u / 2:
        return 2 * u
    scores = block.raw.where(block.visible, 0)
    top = block.raw.where(block.visible, -math.inf).amax(-1, keepdim=True)
    errors = relative_errors(scores, Rounding(u, (1 / scale, 1.0, LOG2_E)))
    below = relative_errors((scores - top).where(block.visible, 0), Rounding(u, (1.0, LOG2_E)))
    changed = errors.maximum(below).amax(-1, keepdim=True).float()
    factors = max(relative_error(scale, u) + relative_error(LOG2_E, u), relative_error(scale * LOG2_E, u))
    # Where the factors are rounded, the product with them is no longer exact.
    return (changed.add_(moved).mul_(2) + 2 * factors).clamp_(max=2 * u).masked_fill_(moved > u / 2, 2 * u)


def score_errors(
    problem: Problem, block: Block, roundoffs: Roundoffs, spread: float, *, level_cancels: bool = True
) -> ScoreErrors:
    """`spread` is the most half-widths that a sum of independent errors reaches."""
    arithmetic = problem.arithmetic
    q_size = rounded_size_of_q(problem, block, roundoffs)
    root_of_terms = q_size.sign().sum(-1, keepdim=True).sqrt_().clamp_(min=1)
    squares = q_size.square()
    size, score_size = against_keys(squares, block.k, Tensor.square_).sqrt_(), block.raw.float().abs_()
    shared, level, helps = torch.zeros_like(root_of_terms), None, None
    is_rounded = isinstance(roundoffs.k, Tensor) or bool(roundoffs.k)
    if level_cancels and (level := _level(block.k, must_be_constant=is_rounded)) is not None:
        from_level = against_keys(squares, block.k, lambda k: k.sub_(level).square_()).sqrt_()
        helps = torch.linalg.vecdot(size - from_level, block.weights.float())[..., None] > 0
        size, shared = from_level.where(helps, size), q_size @ level.abs().mT[:, :, None] * helps

    step = 1 if arithmetic.accumulator is FP32 else NARROW_STEP
    u_dot = (root_of_terms / math.sqrt(step) + 2) * arithmetic.accumulator.roundoff
    of_keys = roundoffs.k.amax(-1, keepdim=True) if isinstance(roundoffs.k, Tensor) else roundoffs.k
    common, u_scores = shared * (roundoffs.q + of_keys), roundoffs.scores
    if isinstance(u_scores, Tensor) or u_scores:  # equal scores stay equal
        differ = size.sum(-1, keepdim=True) > 0
        common, u_scores = common + u_scores * score_size[..., :1] * ~differ, u_scores * differ
    of_q = _known_rounding_of_q(problem, block, size, level, helps) if level_cancels else None
    most = None if of_q is None else of_q.addcmul_(size, u_dot * root_of_terms)
    of_products = size.mul_(roundoffs.q + roundoffs.k + u_dot)
    of_whole = score_size.maximum(shared).mul_(u_dot)
    if isinstance(u_scores, Tensor):
        of_whole.addcmul_(score_size, u_scores)

    def carried(own: Tensor, reach: Tensor) -> ScoreError:
        error = ScoreError(own, common, reach, 2 * block.lse_size + 4, HEADROOM * arithmetic.tanh)
        last_size, u_softmax = score_size, arithmetic.softmax.roundoff
        for feature, before, after in block.steps:
            feature.widen(error, before, block.tile)
            last_size = after.float().abs_()
            if arithmetic.scores:
                error.own.add_(last_size, alpha=3 * arithmetic.scores)
        error.own = error.own.float().add_(last_size, alpha=2 * u_softmax)
        error.own.add_(error.size.float(), alpha=u_softmax)
        return error

    reach = root_of_terms.clamp(max=spread)
    usual = carried(of_products + of_whole, reach)
    largest = usual.own * root_of_terms
    if most is not None or arithmetic.scores or arithmetic.narrow:  # then that is far too much
        of_products *= root_of_terms
        if not arithmetic.narrow:  # the many steps of an fp32 sum may all round one way
            of_whole.addcmul_(score_size.maximum(shared), u_dot * (root_of_terms - 1))
        of_whole += of_products if most is None else of_products.fmin(most)
        largest = largest.minimum(carried(of_whole, torch.ones_like(reach)).own)
    return ScoreErrors(usual.own, largest, usual.common, reach)


def _known_rounding_of_q(
    problem: Problem, block: Block, size: Tensor, level: Tensor | None, from_level: Tensor | None
) -> Tensor | None:
    """What rounding `scale * q` does to each score, worked out for each way to do it.

    It is worth the time only in rows with large products. The other rows get infinity.
    """
    arithmetic, scale = problem.arithmetic, problem.scale
    is_known = not (
        arithmetic.decoding or arithmetic.operands or feature_roundoff(problem, block.tile.arguments)
    )
    if arithmetic.query is FP32 or not is_known or size.amax() <= _LARGE_PRODUCTS:
        return None
    is_large = torch.linalg.vecdot(size, block.weights.float())[..., None] > _LARGE_PRODUCTS
    if not is_large.any():
        return None
    dtype, factors = arithmetic.query.dtype, [scale, scale * LOG2_E]
    if arithmetic.scores or arithmetic.narrow:
        factors += torch.tensor(factors, device="cpu").to(dtype).tolist()
    moved, doubt = torch.zeros_like(size), torch.zeros_like(block.q, dtype=torch.float32)
    for factor in filter(None, factors):
        exact = block.q.float() * factor
        low, high = ((exact * nudge).to(dtype).float() for nudge in (1 - _NEAR_A_TIE, 1 + _NEAR_A_TIE))
        doubt = doubt.maximum((high - low).abs_().nan_to_num_(0, 0) * abs(scale / factor))
        lost = low.sub_(exact).nan_to_num_(0, 0, 0).mul_(scale / factor)  # an overflow is not allowed for
        change = against_keys(lost, block.k)
        if level is not None and from_level is not None:
            change -= lost @ level.mT[:, :, None] * from_level
        moved = moved.maximum(change.abs_())
    if doubt.any():
        moved += against_keys(doubt, block.k, Tensor.abs_)
    return moved.mul_(HEADROOM).masked_fill_(~is_large, math.inf)


def rounded_size_of_q(problem: Problem, block: Block, roundoffs: Roundoffs) -> Tensor:
    """|scale * q|. A subnormal one loses as much as a larger one would, so it counts as that."""
    size = block.q.float().abs_()
    used = size.sign()
    return size.mul_(abs(problem.scale)).clamp_(min=problem.arithmetic.query.tiny / roundoffs.q).mul_(used)


def _level(k: Tensor, *, must_be_constant: bool) -> Tensor | None:
    """[batch, KV head, 1, dim]: the level of each channel that is far from 0 in most keys, if any is.

    Any level is right for the errors of q. Where k is rounded too, only equal values move alike.
    """
    sample = k[:, :, :: max(1, k.shape[2] // _SAMPLED_KEYS)].float()
    level = sample.median(2, keepdim=True).values
    level *= level.abs() > 2 * (sample - level).abs_().mean(2, keepdim=True)
    if must_be_constant and level.any():
        level *= k.amin(2, keepdim=True) == k.amax(2, keepdim=True)
    return level if level.any() else None
