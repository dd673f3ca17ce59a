"""How far a correct kernel may be from the reference, element by element.

The bound is a function of the tensors alone, so the same tensors get the same bound from a probe as from a
user. Let p be a row's weights, o its exact output, u the roundoff of the input type and u32 that of fp32.
Each freedom of a correct kernel perturbs the weights. Weight j gets an error of half-width

    e_j = p_j * (u + u32 * (4 + sqrt(n)) + A_j) + underflow_j

u rounds the weight, and the second term sums n visible keys. underflow_j is for a weight below the format's
normal range: half its smallest step, or the weight itself. A_j is the score's error, from score_errors.py. It
enters through expm1, so it holds when it is large, and is measured from the key that has most of the weight,
if one has. An element's bound is the smaller of two forms.

1. The worst case, in which nothing cancels: sum_j e_j (|v_j| + |o|). Its second half is the denominator's, so
   one value of that must also fit all the channels of a row.
2. The errors as independent uniform ones, for which Hoeffding's inequality gives

       z / sqrt(3) * sqrt(sum_j e_j^2 (v_j^2 + o^2)) + u |o|,    z = sqrt(2 ln(2N / FALSE_ALARM))

   for all N elements of the call. The last term is for equal weights, which all round one way. The errors
   are not independent where tokens repeat or V follows K. correlation.py measures by how much, and widens
   this form by that. It is slow, so it is done only for the rows whose verdict depends on it.

Both forms gain n/2 * u32 * |o| for sums that drift, and the output's own rounding. Beside an extra logit of
weight w, equal weights are no longer 1, so their sum drifts too: by (1 + w) n/2 * u32, since it may start at
w. A 16-bit sum loses no more than a term's own size, so keys of negligible weight don't count towards its n.
An empty row must be exactly zero. The LSE is bounded by the same terms. Errors that a correct kernel makes in
full carry the factor HEADROOM. The allowances' terms are in attention/allowances.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.formats import FP32
from fmha_harness.oracle.arithmetic import Arithmetic
from fmha_harness.oracle.comparison import Output, excess, lse_excess
from fmha_harness.oracle.correlation import TRIALS, measure_correlation
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, over_values
from fmha_harness.oracle.rounding import HEADROOM
from fmha_harness.oracle.score_errors import NARROW_STEP, actual_roundoffs, score_errors, value_roundoff

FALSE_ALARM = 1e-7
"""The chance, for one probe of one case, that independent roundings add up beyond the bound."""
_LARGEST_EXPONENT = 20
"""Far past any use, and clear of fp32's overflow."""
_LEAST_ERROR = 2.0**-50
"""The terms are worked out in fp32. Its square keeps them clear of underflow, which would lose them."""
_FIRST_ROWS = 8


class Bound(NamedTuple):
    """Each is [batch, KV head, head in its group, row, dv or 1], in fp32."""

    out: Tensor
    lse: Tensor
    worst_out: Tensor
    worst_lse: Tensor
    """The worst cases, which the first two never exceed."""
    drift: Tensor
    """The relative error that may have the same sign everywhere."""
    denominator: Tensor
    """The worst relative error of the sum of a row's weights. All its channels share that."""


class _WeightErrors(NamedTuple):
    """For each weight, absolute; and for each row, relative."""

    weights: Tensor
    summed: Tensor
    """Of the weights' sum against the extra logit, from errors in the scores."""


def spread(elements: int) -> float:
    """How many half-widths a sum of uniform errors stays within, for all of so many elements."""
    return math.sqrt(2 * math.log(2 * max(elements, 1) / FALSE_ALARM) / 3)


def spread_of(problem: Problem) -> float:
    return spread(problem.rows * problem.dv)


def bound(problem: Problem, block: Block, found: Sequence[Output] | None) -> Bound:
    """A bound that gives each of `found`, the kernel's results for this block, its right verdict.

    With None it holds for any result, which takes far longer.
    """
    limits = _bound(problem, block, TRIALS if found is None else None)
    if not found or (margins := _all_margins(block, limits.out, limits.lse, found)).max() <= 1 / HEADROOM:
        return limits
    # No wider bound would pass a row that is beyond the worst case.
    at_worst = _all_margins(block, limits.worst_out, limits.worst_lse, found)
    doubt = margins.where((at_worst <= 1) & (at_worst < margins), 0)
    rows = doubt.argsort(descending=True, stable=True)[: int((doubt > 1 / HEADROOM).sum())]
    for some in (rows[:_FIRST_ROWS], rows[_FIRST_ROWS:]):
        if not _widen(problem, block, limits, found, some):
            break  # the verdict stands, whatever the other rows need
    return limits


def _widen(problem: Problem, block: Block, limits: Bound, found: Sequence[Output], rows: Tensor) -> bool:
    """Allows for correlated errors in these rows, as far as they need. Returns whether they pass then."""
    for trials in (0, TRIALS // 6, TRIALS):
        if len(rows):
            part = block.of_rows(rows)
            wider = _bound(problem, part, trials)
            limits.out[:, :, :, rows], limits.lse[:, :, :, rows] = wider.out, wider.lse
            margins = _all_margins(part, wider.out, wider.lse, [one.of_rows(rows) for one in found])
            rows = rows[margins > (1 if trials == TRIALS else 1 / HEADROOM)]
    return not len(rows)


def _all_margins(block: Block, out: Tensor, lse: Tensor, found: Sequence[Output]) -> Tensor:
    return reduce(torch.maximum, (_margins(block, out, lse, one) for one in found))


def _margins(block: Block, out: Tensor, lse: Tensor, found: Output) -> Tensor:
    """For each row, over all heads and sequences."""
    margins = excess(found.out.unflatten(1, block.out.shape[1:3]), block.out, out).amax(-1, keepdim=True)
    if found.lse is not None:
        sums = found.lse.unflatten(1, block.out.shape[1:3])
        margins = margins.maximum(lse_excess(sums, block.lse, lse, block.keys_seen))
    return margins.amax((0, 1, 2, 4))


def _bound(problem: Problem, block: Block, trials: int | None) -> Bound:
    """With `trials`, it allows for the correlation that so many show."""
    arithmetic, size, z = problem.arithmetic, block.out.float().abs_(), spread_of(problem)
    of_lse = (block.lse_size.float() + 2) * (4 * arithmetic.softmax.roundoff)
    if not block.weights.shape[-1]:
        lse = of_lse + arithmetic.weight_roundoff
        return Bound(size, lse, size, lse, of_lse, of_lse)
    p, extra = block.weights.float(), block.extra_weight.float()
    underflow = _absolute_errors(problem, block, p)
    steps, u_sum = _summing_steps(problem, block, p, underflow), arithmetic.sum_roundoff
    drift = of_lse.addcmul_(steps, 1 + extra.sign() + extra, value=u_sum / 2)
    u_weights = arithmetic.weights.roundoff + value_roundoff(problem, block)
    summing = u_sum * (4 + steps.sqrt())

    roundoffs = actual_roundoffs(problem, block)
    scores = score_errors(problem, block, roundoffs, z)
    usual = _from_scores(block, p, scores.half_width, scores.reach, scores.common, z)
    worst = _from_scores(block, p, scores.largest, None, scores.common, z)
    usual.weights.addcmul_(p, summing + u_weights)
    worst.weights.addcmul_(p, summing * z + HEADROOM * u_weights)
    lost = torch.zeros_like(drift)
    if underflow is not None:
        lost = underflow.sum(-1, keepdim=True)
        for errors in (usual, worst):
            errors.weights.add_(underflow)
    denominator, of_lse = worst.weights.sum(-1, keepdim=True), drift + lost + arithmetic.weight_roundoff
    if block.keep is not None:  # the weights may be rounded again, and so may the factor 1 / (1 - p)
        for errors in (usual, worst):
            errors.weights.add_(p, alpha=arithmetic.weight_roundoff)
            errors.weights.add_(0 if underflow is None else underflow)
        drift = drift + arithmetic.weight_roundoff

    def with_extra_logit(summed: Tensor) -> Tensor:
        return extra * summed.clamp(max=_LARGEST_EXPONENT).expm1()

    of_partials = drift + HEADROOM * arithmetic.partials
    worst.weights.addcmul_(p, of_partials).clamp_(min=_LEAST_ERROR**2)
    worst_noise = over_values(_dropped(block, worst.weights), block.v, Tensor.abs_)
    worst_noise.addcmul_(size, denominator + with_extra_logit(worst.summed))

    usual.weights.add_(p, alpha=arithmetic.partials)
    squares = usual.weights.clamp(min=_LEAST_ERROR).square_()
    variance = over_values(_dropped(block, _dropped(block, squares)), block.v, Tensor.square_)
    noise = variance.addcmul_(size.square(), squares.sum(-1, keepdim=True)).sqrt_().mul_(z)
    summed = usual.summed
    if trials is not None:
        measured = measure_correlation(problem, block, roundoffs, usual.weights, underflow, noise, z, trials)
        noise = noise.maximum(measured.noise).addcmul_(measured.partial_sums, of_partials + 2 * lost)
        summed = summed.maximum(measured.lse)
    summed = summed.minimum(worst.summed)
    drift = drift + with_extra_logit(summed)
    noise.addcmul_(size, drift + lost + arithmetic.weight_roundoff + HEADROOM * arithmetic.partials)
    noise = noise.add_(_LEAST_ERROR / 16).fmin(worst_noise)
    return Bound(
        _with_output_rounding(arithmetic, block, size, noise),
        summed + of_lse,
        _with_output_rounding(arithmetic, block, size, worst_noise),
        worst.summed + of_lse,
        drift + 2 * lost,
        denominator,
    )


def _with_output_rounding(arithmetic: Arithmetic, block: Block, size: Tensor, noise: Tensor) -> Tensor:
    output = arithmetic.output
    noise += output.tiny * (bool(arithmetic.partials) + bool(arithmetic.decoding))  # these may underflow
    rounding = (size + noise).mul_(output.roundoff).clamp_(min=output.tiny)
    return noise.add_(rounding, alpha=HEADROOM).masked_fill_(block.keys_seen == 0, 0)


def _dropped(block: Block, errors: Tensor) -> Tensor:
    return block.dropped(errors).float()


def _from_scores(
    block: Block, p: Tensor, errors: Tensor, reach: Tensor | None, common: Tensor, z: float
) -> _WeightErrors:
    """The scores' `errors` are independent half-widths with that `reach`, or without one their largest."""
    lead = torch.zeros_like(common)
    if p.amax() > 0.5:  # only differences of scores matter, so the leading key's own error is in the others'
        leading = p.round().mul_(errors)
        lead = leading.sum(-1, keepdim=True)
        errors = errors.sub_(leading, alpha=2).add_(lead)
    exponent = errors if reach is None else errors.mul_(reach)
    # By Jensen's inequality, the denominator shrinks by no more than this.
    gain = torch.linalg.vecdot(exponent, p)[..., None].clamp_(max=_LARGEST_EXPONENT / 2).exp_()
    if exponent.amax() <= _LARGEST_EXPONENT:
        moved = exponent.expm1_().mul_(p)
    else:  # a weight that is too small for fp32 may have an error that is not
        largest = (block.scores - block.lse).float().add_(exponent).clamp_(max=_LARGEST_EXPONENT).exp_()
        moved = exponent.neg_().expm1_().neg_().mul_(largest).where(block.visible, 0)
    moved.mul_(gain if reach is None else gain / reach)
    if reach is None:
        return _WeightErrors(moved, (common + lead).float() + moved.sum(-1, keepdim=True))
    scatter = torch.linalg.vector_norm(moved, dim=-1, keepdim=True)
    return _WeightErrors(moved, (common + reach * lead).float() + z * scatter)


def _absolute_errors(problem: Problem, block: Block, p: Tensor) -> Tensor | None:
    """None where the formats have all of fp32's range, and the sums all of its digits."""
    if problem.arithmetic.weights.tiny > FP32.tiny or problem.arithmetic.narrow:
        return underflow_errors(problem.arithmetic, p, block.extra_weight.float(), block.v)
    return None


def _summing_steps(problem: Problem, block: Block, p: Tensor, absolute: Tensor | None) -> Tensor:
    """How often a row's sums are rounded. Keys that are left out of the count are added to `absolute`."""
    arithmetic, keys = problem.arithmetic, block.keys_seen.float()
    if absolute is None or not arithmetic.narrow:
        return keys
    steps, is_small = keys / NARROW_STEP, p < arithmetic.sum_roundoff / (4 * keys.clamp(min=1))
    fewer = 2 * (~is_small).sum(-1, keepdim=True)  # each may rescale the sum, and is then added
    is_sparse = (fewer < steps) & (steps * arithmetic.sum_roundoff > 1 / 64)
    absolute.addcmul_(p, is_small & is_sparse)
    return fewer.where(is_sparse, steps)


def underflow_errors(arithmetic: Arithmetic, p: Tensor, extra_weight: Tensor, v: Tensor) -> Tensor:
    """Each weight's absolute error beyond the roundoff, where it is small for its format."""
    format = arithmetic.weights
    unit: Any = 1 / (arithmetic.normalised_scale or 1)  # the weight that the format stores as 1
    if arithmetic.weight_scale and not arithmetic.normalised_scale and p.shape[-1]:
        unit = p.amax(-1, keepdim=True).maximum(extra_weight) / arithmetic.weight_scale
    if arithmetic.largest_code and p.shape[-1]:
        scales = v.float().abs().amax(-1)[:, :, None, None] / arithmetic.largest_code
        unit = (p.amax(-1, keepdim=True) / scales).nan_to_num(0, 0).clamp(min=unit)
    error = p.clamp(max=format.tiny * unit).mul_(p.clone().lt_(format.tiny / format.roundoff * unit))
    for below, more in format.tapers:
        error.addcmul_(p, p < below * unit, value=more)
    return error.mul_(HEADROOM)
