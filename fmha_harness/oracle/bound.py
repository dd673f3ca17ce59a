"""How far a correct kernel may be from the reference, element by element.

Let p be a row's weights, o its exact output, u the roundoff of the input type and u32 that of fp32. Each
freedom of a correct kernel perturbs the weights. Weight j gets an error of half-width

    e_j = p_j * (u + u32 * (4 + sqrt(n)) + A_j) + underflow_j

u rounds the weight, and the second term sums n visible keys. underflow_j is for a weight below the format's
normal range: half its smallest step, or the weight itself. A_j is the score's error: u * sqrt(sum_c (scale
q_c k_jc)^2) for rounding scale * q, plus fp32 errors in proportion to the sizes of the score and the LSE.
Each feature carries it through its own step (`Feature.widen`). It enters through expm1, so it holds when it
is large.

Softmax ignores what all scores share, so A_j leaves out the shift, and is measured from the key that has
most of the weight, if one has. Most probes build Q from powers of two times a value for which scale * q and
scale * log2(e) * q round almost exactly. That shrinks the first part of A_j by 8 to 64 times.

Where V has random signs, the errors add as independent uniform ones, and Hoeffding's inequality gives

    |error| <= z / sqrt(3) * sqrt(sum_j e_j^2 (v_j^2 + o^2)) + u |o|,    z = sqrt(2 ln(2N / FALSE_ALARM))

for all N elements compared; the last term is for equal weights, which all round one way. Where V is coded by
position, or is a view of K and so follows the scores, nothing cancels, and the bound is the worst case,
sum_j e_j (|v_j| + |o|). Its second half is the denominator's, so one value of that must also fit all the
channels of a row. Both forms then gain n/2 * u32 * |o|, for sums that drift, and the output's own rounding.
Beside an extra logit of weight w, equal weights are no longer 1, so their sum drifts too: by (1 + w) n/2 *
u32, since it may start at w. Where a probe makes large partial sums cancel, they drift by their own size,
sum_j p_j |v_j|. An empty row must be exactly zero. The LSE is bounded by the same terms. Errors that a
correct kernel makes in full carry the factor HEADROOM.

Truncation stays inside an element's bound, so the probe `same_sign` also tests the mean signed error against
what rounding to nearest allows. That test is left out where weights cluster (`Feature.clusters_weights`).

The allowances' terms are in attention/allowances.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.precision.formats import FP32
from fmha_harness.attention.views import ScoreError
from fmha_harness.oracle.arithmetic import Arithmetic
from fmha_harness.oracle.draw import HEADROOM
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, against_keys, over_values

FALSE_ALARM = 1e-7
"""The chance, for one probe of one case, that independent roundings add up beyond the bound."""
NARROW_STEP = 8
"""Tensor cores add this many products exactly before they round to a 16-bit accumulator."""


class Bound(NamedTuple):
    out: Tensor
    lse: Tensor
    drift: Tensor
    """For each row, the relative error that may have the same sign everywhere."""
    denominator: Tensor
    """For each row, the relative error of the sum of its weights. All its channels share that."""


class WeightErrors(NamedTuple):
    """Half-widths. The weights' are absolute; the rest are relative, and one for each row."""

    weights: Tensor
    underflow: Tensor
    summed: Tensor
    """Of the weights' sum against the extra logit, from errors in the scores."""
    drift: Tensor


def spread(elements: int) -> float:
    """How many half-widths a sum of uniform errors stays within, for all of so many elements."""
    return math.sqrt(2 * math.log(2 * max(elements, 1) / FALSE_ALARM) / 3)


def bound(problem: Problem, inputs: Inputs, batch: Batch, block: Block, elements: int) -> Bound:
    arithmetic, size = problem.arithmetic, block.out.abs()
    errors = weight_errors(problem, inputs, batch, block, elements, worst=inputs.worst)
    drift = errors.drift + block.extra_weight * errors.summed.clamp(max=30).expm1()
    denominator = errors.weights.sum(-1, keepdim=True)
    if block.keep is not None:  # the weights may be rounded again, and so may the factor 1 / (1 - p)
        errors.weights.add_(block.weights, alpha=arithmetic.weight_roundoff)
        errors.weights.add_(underflow_errors(arithmetic, block))
        drift = drift + arithmetic.weight_roundoff
    if inputs.worst:
        noise = over_values(block.dropped(errors.weights), block.v, torch.abs_)
        with_size = denominator
    else:
        squares = errors.weights.square_()
        variance = over_values(block.dropped(block.dropped(squares)), block.v, Tensor.square_)
        variance.addcmul_(size.square(), squares.sum(-1, keepdim=True))
        # Equal weights all round the same way, and so do all that underflow.
        level = block.v.sum(2, dtype=torch.float32).abs_()[:, :, None, None] / max(block.v.shape[2], 1)
        noise = variance.sqrt_().mul_(spread(elements)).addcmul_(errors.underflow, level.double())
        with_size = errors.underflow + arithmetic.weight_roundoff
    noise.addcmul_(size, with_size + drift)
    if inputs.probe.cancels:
        partial_sums = over_values(block.dropped(block.weights), block.v, torch.abs_)
        noise.addcmul_(partial_sums, errors.drift + 2 * errors.underflow + arithmetic.decoding)
    if arithmetic.partials:
        partials = _of_partials(block, elements, worst=inputs.worst or inputs.probe.cancels)
        noise += partials * arithmetic.partials + arithmetic.output.tiny
    if arithmetic.decoding:
        noise += arithmetic.output.tiny  # a decoded value may underflow
    rounding = size.add_(noise).mul_(arithmetic.output.roundoff).clamp_(min=arithmetic.output.tiny)
    lse = errors.summed + errors.drift + errors.underflow + arithmetic.weight_roundoff
    return Bound(
        noise.add_(rounding, alpha=HEADROOM).mul_(block.keys_seen.sign()),
        lse,
        drift + 2 * errors.underflow,
        denominator,
    )


def _of_partials(block: Block, elements: int, *, worst: bool) -> Tensor:
    """The partial outputs' sizes, weighted and summed, for any way to split the keys."""
    weights = block.dropped(block.weights)
    if worst:
        return over_values(weights, block.v, torch.abs_).mul_(HEADROOM)
    scatter = over_values(weights.square(), block.v, Tensor.square_).sqrt_()
    return scatter.mul_(spread(elements)).add_(block.out.abs(), alpha=HEADROOM)


def weight_errors(
    problem: Problem, inputs: Inputs, batch: Batch, block: Block, elements: int, *, worst: bool
) -> WeightErrors:
    """With `worst`, each weight's error is its largest, for a sum in which nothing cancels."""
    arithmetic, p = problem.arithmetic, block.weights
    score, common, reach = score_errors(problem, inputs, batch, block, elements)

    # Only differences of scores matter. Measured from a key that has most of the weight, its own is zero.
    leading = p.round().float().mul_(score)
    lead = leading.sum(-1, keepdim=True)
    score = score.sub_(leading, alpha=2).add_(lead)
    # Half of expm1 of twice the error covers renormalising too. In float64, exp - 1 will do, and is faster.
    doubled = score.mul_(2 * reach).clamp_(max=60).double().exp_().sub_(1).mul_(p)
    summed = (reach * lead + common).double().add_(doubled.sum(-1, keepdim=True), alpha=0.5)

    steps = block.keys_seen / NARROW_STEP if arithmetic.narrow else block.keys_seen
    u_sum = max(arithmetic.accumulator.roundoff, arithmetic.softmax.roundoff)
    summing = u_sum * (4 + steps.sqrt()) * (spread(elements) if worst else 1)
    underflow = underflow_errors(arithmetic, block)
    absolute = doubled.div_(2 if worst else 2 * reach.double())
    absolute.addcmul_(p, summing + arithmetic.weight_roundoff).add_(underflow)
    sums = 1 + block.extra_weight.sign() + block.extra_weight
    drift = (block.lse_size + 2).mul_(4 * arithmetic.softmax.roundoff).add_(steps * sums, alpha=u_sum / 2)
    return WeightErrors(absolute, underflow.sum(-1, keepdim=True), summed, drift)


def underflow_errors(arithmetic: Arithmetic, block: Block) -> Tensor:
    """Each weight's absolute error beyond the roundoff, where it is small for its format."""
    p, format = block.weights, arithmetic.weights
    unit: Any = 1 / (arithmetic.normalised_scale or 1)  # the weight that the format stores as 1
    if arithmetic.weight_scale and not arithmetic.normalised_scale and p.shape[-1]:
        unit = p.amax(-1, keepdim=True).maximum(block.extra_weight) / arithmetic.weight_scale
    error = p.clamp(max=format.tiny * unit).mul_(p.clone().lt_(format.tiny / format.roundoff * unit))
    for below, more in format.tapers:
        error.addcmul_(p, p < below * unit, value=more)
    return error.mul_(HEADROOM)


def score_errors(
    problem: Problem, inputs: Inputs, batch: Batch, block: Block, elements: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The half-width of each score's own error; the error that all scores of a row share; and each row's
    factor from a half-width to the largest error. fp32 has the range for these, and digits to spare."""
    arithmetic, u_q = problem.arithmetic, inputs.q_roundoff + inputs.operands
    q_size = block.q.float().abs_()
    used = q_size.sign()
    root_of_terms = used.sum(-1, keepdim=True).sqrt_()
    reach = root_of_terms.clamp(1, spread(elements))
    q_size.mul_(abs(problem.scale)).clamp_(min=arithmetic.query.tiny / u_q).mul_(used)
    squared: Callable[[Tensor], Tensor]
    if batch.k_shift is None:
        common, squared = torch.zeros_like(reach), Tensor.square_
    else:
        shift = batch.k_shift.float()
        common, squared = u_q * (q_size @ shift.abs())[..., None], lambda k: k.sub_(shift).square_()
    size = against_keys(q_size.square_(), block.k, squared).sqrt_()

    step = 1 if arithmetic.accumulator is FP32 else NARROW_STEP
    u_dot = root_of_terms.div_(math.sqrt(step)).add_(2).mul_(arithmetic.accumulator.roundoff)
    u_raw = u_dot
    if arithmetic.scores:  # before the scale and after it. Equal scores stay equal.
        differ = size.sum(-1, keepdim=True) > 0
        u_raw = u_dot + 2 * arithmetic.scores * differ
        common = common + 2 * arithmetic.scores * block.raw[..., :1].abs().sum(-1, keepdim=True) * ~differ
    score_size = block.raw.float().abs_()
    own = size.mul_(u_q + u_dot).addcmul_(score_size, u_raw)
    error = ScoreError(own, common, reach, 2 * block.lse_size + 4, HEADROOM * arithmetic.tanh)
    for feature, before, after in block.steps:
        feature.widen(error, before, block.tile)
        score_size = after.float().abs_()
        if arithmetic.scores and arithmetic.output.bits == 16:
            error.own.add_(score_size, alpha=3 * arithmetic.scores)
    u_softmax = arithmetic.softmax.roundoff
    own = error.own.float().add_(score_size, alpha=2 * u_softmax).add_(error.size.float(), alpha=u_softmax)
    return own, error.common, reach
