"""How far a correct backward pass may be from the reference.

With M dropout's factor on each weight, and g the derivative of all that acts on a score:

    dP = M * (dO V')      D = rowsum(dO * O) - dLSE      dS = g * P * (dP - D)
    dQ = scale * dS K     dK = scale * dS' Q             dV = (M * P)' dO

An extra logit of weight P_x has the gradient -sum(P_x * D). Each freedom of a correct pass gives an error of
known half-width, where u is the input type's roundoff:

a score  e, as in oracle/bound.py: about u * scale * sqrt(sum q^2 k^2). A shift of K counts, since the two
         passes may round differently. Where a probe's Q and K are both nearly exact, u is what is left.
the LSE  sum(P * e) + u, and the drift of fp32 sums.
P        P * (e + u * sqrt(2 + n)), where a gradient is rounded to the input type n times: once for each head
         of a group and each declared tile.
dP       u * |dP|, and the fp32 dot product's error.
D        The root sum of squares of e * P * (dP - D), of P times the error of dP, and of u * dO * O; and
         u * |D|.
dS       The error of P times |dP - D|, and P times the error of dP, both times g; and for g itself, e times
         `Feature.curvature`.

The errors of dP and D follow their own sizes and not their difference, which allows for cancellation. Each
quantity also has a term for underflow, and errors in an exponent go through expm1.

An element's bound is z * sqrt(sum of squared independent errors) + sum of coherent errors + r * |reference|.
z is the forward bound's factor for the number of elements compared, about 4. r is u for equal weights, which
all round alike, plus 1.25 * u * (n + 1) / 2 and the drift of the accumulator.

dQ sums along a row. The errors of D and of the LSE are one number for the row, so they are coherent: the
first gives z * error(D) * scale * |sum P g k|, which a shift of K multiplies. With position-coded V all
errors count as coherent too.

dK, dV and an extra logit's gradient sum down the rows. Each row's error is odd in that row's dO, whose signs
are random, so the rows are independent. In `same_sign` they are not, and the errors of D (for dK) and of P
(for dV) count as coherent too.

Under `narrow_partials` the keys, and the rows, may be cut into parts that each have a pass of their own. A
part's dO is then its share of the whole, rounded, which puts u * |dO| * |v - its output| on dP, and u on P.
Its output is rounded, which puts u * |dO| * (P |V|) on D. And its gradients are rounded before they are
added. Their sizes are taken from those of `_PARTS` equal parts, since they may be far above their sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fmha_harness.oracle.backward.reference import Derivatives, over_rows
from fmha_harness.oracle.bound import spread, underflow_errors
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, over_values
from fmha_harness.oracle.rounding import HEADROOM
from fmha_harness.oracle.score_errors import NARROW_STEP, backward_roundoffs, largest_roundoffs, score_errors

_PARTS = 8


@dataclass
class Sum:
    """A gradient and its errors, in the form in which the shares of blocks of rows add up."""

    value: Tensor
    variance: Tensor
    """The sum of the squared half-widths of independent errors."""
    coherent: Tensor
    """The sum of the errors that may all have one sign."""
    terms: Tensor
    """How many visible pairs of a row and a key have a part in it."""

    def __iadd__(self, other: Sum) -> Sum:
        self.value += other.value
        self.variance += other.variance
        self.coherent += other.coherent
        self.terms = self.terms + other.terms
        return self


class Shares(NamedTuple):
    dq: Sum
    dk: Sum
    dv: Sum
    arguments: dict[str, Sum]
    """For each score, or each row, that an argument has a part in."""


class _Errors(NamedTuple):
    """Absolute half-widths."""

    weights: Tensor
    """Of P as it multiplies dO, without the error of the LSE."""
    d_raw: Tensor
    """Of dS, without the errors of the LSE and of D."""
    d_scores: Tensor
    """Likewise, before the slope of the features' steps."""
    delta: Tensor
    """Of D, for each row."""
    lse: Tensor
    growth: Tensor
    """For each row, the largest factor that an error in the LSE puts on P."""


def shares(
    problem: Problem, inputs: Inputs, batch: Batch, block: Block, exact: Derivatives, drift: Tensor, size: int
) -> Shares:
    """`drift` is the forward bound's, for these rows; `size` is how many elements are compared."""
    errors = _errors(problem, inputs, batch, block, exact, drift, size)
    visible = block.visible.expand(block.weights.shape)
    keys_seen, rows_seeing = visible.sum(-1, keepdim=True), visible.sum((2, 3))[..., None]
    lever = block.weights if exact.slope is None else block.weights * exact.slope
    scale, rounded = abs(problem.scale), problem.arithmetic.query
    smallest = rounded.tiny / rounded.roundoff  # a scaled operand below this is rounded as if it were this

    def k_size(k: Tensor) -> Tensor:
        return k.abs_().mul_(scale).clamp_(min=smallest)

    # Along a row, the errors of D and of the LSE are one number each, so their effect is known exactly.
    # That of D is what is left of the cancellation in dP - D, and a shift of K multiplies it.
    along_row = over_values(lever, block.k).abs_().mul_(errors.delta * errors.growth * (scale * spread(size)))
    along_row.addcmul_(exact.dq.abs(), errors.growth - 1)
    if inputs.correlated:
        along_row += over_values(errors.d_raw, block.k, k_size)
    squares = over_values(errors.d_raw.square(), block.k, lambda k: k_size(k).square_())
    partials = problem.arithmetic.partials
    if partials:
        parts = zip(exact.d_raw.chunk(_PARTS, -1), block.k.chunk(_PARTS, -2), strict=True)
        squares += _of_parts((over_values(*part) for part in parts), partials * scale)
    dq = Sum(exact.dq, squares, along_row, keys_seen)

    # Down a column they are independent, as each is odd in its own row of dO.
    from_delta = lever.abs() * (errors.delta * errors.growth)
    q_size = (block.q * scale).abs_().clamp_(min=smallest)
    arguments = _of_arguments(block, exact, errors, same_sign=inputs.probe.tests_bias)
    in_dk = errors.d_raw.addcmul_(exact.d_raw.abs(), errors.lse).add_(from_delta)
    in_dv = block.dropped(errors.weights.addcmul_(block.weights, errors.lse))
    same_sign, none = inputs.probe.tests_bias, exact.dq.new_zeros(())
    coherent_dk = over_rows(from_delta, q_size) if same_sign else none.clone()
    coherent_dv = over_rows(in_dv, exact.d_out.abs()) if same_sign else none.clone()
    dk = Sum(exact.dk, over_rows(in_dk.square_(), q_size.square_()), coherent_dk, rows_seeing)
    dv = Sum(exact.dv, over_rows(in_dv.square_(), exact.d_out.square()), coherent_dv, rows_seeing)
    if partials:
        for total, weights, rows, factor in (
            (dk, exact.d_raw, block.q, scale),
            (dv, block.dropped(block.weights), exact.d_out, 1),
        ):
            parts = zip(weights.chunk(_PARTS, -2), rows.chunk(_PARTS, -2), strict=True)
            total.variance += _of_parts((over_rows(*part) for part in parts), partials * factor)
    return Shares(dq, dk, dv, arguments)


def _of_parts(parts: Iterable[Tensor], roundoff: float) -> Tensor | float:
    """The squared half-width from rounding any sum of these, which is at most their own sum of sizes."""
    return sum(part.square_() for part in parts) * (_PARTS * roundoff**2)


def _of_arguments(block: Block, exact: Derivatives, errors: _Errors, *, same_sign: bool) -> dict[str, Sum]:
    visible, from_delta, sums = block.visible.expand(block.weights.shape), errors.delta * errors.growth, {}
    for name, slope in exact.score_slopes.items():
        error = errors.d_scores.addcmul(exact.d_scores.abs(), errors.lse).addcmul_(block.weights, from_delta)
        sums[name] = Sum(exact.d_scores * slope, error.mul_(slope).square(), error.abs() * same_sign, visible)
    for name, slope in exact.extra_slopes.items():
        error = block.extra_weight * (from_delta + exact.delta.abs() * errors.lse) * slope.abs()
        terms = visible.sum(-1, keepdim=True) + (exact.d_lse != 0)
        sums[name] = Sum(exact.d_extra * slope, error.square(), error * same_sign, terms)
    return sums


def stores(problem: Problem, batch: Batch) -> tuple[int, int]:
    """How often dQ, and dK or dV, may be rounded to the input type: for each head, and each declared tile."""
    tile = problem.claims.gradient_tile
    keys, rows = (math.ceil(tensor.shape[2] / tile) if tile else 1 for tensor in (batch.k, batch.q))
    return keys, rows * problem.heads // problem.kv_heads


def limit(problem: Problem, total: Sum, size: int, *, stored: int) -> Tensor:
    """The bound of a finished sum, which is rounded to the input type `stored` times. 0 if it has no term."""
    arithmetic = problem.arithmetic
    steps = total.terms.double() / (NARROW_STEP if arithmetic.narrow else 1)
    drift = arithmetic.accumulator.roundoff * (steps / 2).minimum(spread(size) * steps.sqrt())
    # Equal weights all round the same way. The result may also be scaled after it was rounded.
    relative = (
        drift
        + arithmetic.weight_roundoff
        + 2 * (arithmetic.operand_roundoff + arithmetic.partials)
        + HEADROOM * arithmetic.output.roundoff * (stored + 1) / 2
    )
    noise = total.variance.sqrt().mul_(spread(size)).add_(total.coherent)
    stored *= _PARTS if arithmetic.partials else 1
    underflow = HEADROOM * arithmetic.output.tiny * stored * max(1, abs(problem.scale))
    return noise.addcmul_(total.value.abs().add_(noise), relative).add_(underflow).mul_(total.terms > 0)


def _errors(
    problem: Problem, inputs: Inputs, batch: Batch, block: Block, exact: Derivatives, drift: Tensor, size: int
) -> _Errors:
    arithmetic, p, group = problem.arithmetic, block.weights, problem.heads // problem.kv_heads
    u, u_sum = arithmetic.weight_roundoff, arithmetic.sum_roundoff

    # The backward pass may round `scale * k` where the forward pass rounded `scale * q`. So its scores are
    # exact only if both are, and a shift of K does not cancel against the LSE.
    roundoffs = largest_roundoffs(problem, block)
    is_exact = inputs.probe.exact_k and inputs.probe.applies(problem)
    of_scores = backward_roundoffs(problem, block) if is_exact else roundoffs
    scores = score_errors(problem, block, of_scores, spread(size), level_cancels=False)
    score, reach = (scores.half_width + scores.common).double(), scores.reach.double()
    own = (score * reach).clamp_(max=30).expm1_().div_(reach)
    mean = (own * p).sum(-1, keepdim=True)
    shared = (drift + u).clamp_(max=30)
    growth = (1 + reach * mean) * shared.exp()

    # dP may pass through the input type, as it does when autograd differentiates the rounding of P.
    u_dot = arithmetic.accumulator.roundoff * (2 + math.sqrt(problem.dv)) + 2 * arithmetic.truncation
    v_norm = vector_norm(block.v.double(), dim=-1)[:, :, None, None]
    products = block.dropped(exact.d_out.abs().amax(-1, keepdim=True) * v_norm)
    dp_size = exact.d_weights.abs()
    summing = u_sum * (4 + math.sqrt(p.shape[-1] / (NARROW_STEP if arithmetic.narrow else 1)))
    in_dp = (
        (dp_size * (u + u_dot)).add_(products, alpha=u_dot + summing).add_(arithmetic.weights.tiny).mul_(p)
    )
    of_parts = torch.zeros_like(mean)
    if arithmetic.partials:  # a part's share of dO may also underflow
        d_out = exact.d_out.abs().amax(-1, keepdim=True)
        of_parts = (p * d_out).clamp_(max=arithmetic.output.tiny)
        in_dp += block.dropped((p * d_out).mul_(arithmetic.partials).add_(of_parts)) * (
            2 * v_norm.amax(-1, keepdim=True)
        )
        of_parts /= d_out.clamp(min=arithmetic.output.tiny)

    def gathered(errors: Tensor) -> Tensor:
        total: Tensor = vector_norm(errors, 1 if inputs.correlated else 2, -1, keepdim=True)
        return total

    # D comes from the forward pass's output, with all its errors, and rounded.
    difference, underflow = (
        (exact.d_weights - exact.delta).abs_(),
        underflow_errors(arithmetic, p, block.extra_weight, block.v),
    )
    from_output = (exact.d_weights - exact.delta - exact.d_lse).abs_()
    delta = gathered((own * p).mul_(from_output).add_(in_dp).addcmul_(underflow, dp_size, value=2))
    delta += gathered(exact.d_out * block.out) * (
        arithmetic.output.roundoff + arithmetic.partials + u_dot + drift
    )
    if arithmetic.partials:
        delta += (
            gathered(exact.d_out * over_values(block.dropped(p), block.v, Tensor.abs_)) * arithmetic.partials
        )
    delta += gathered(exact.d_out) * arithmetic.output.tiny + (exact.delta + exact.d_lse).abs() * shared
    delta += exact.d_lse.abs() * u
    delta *= growth

    # One rounding each for P, dS and the scaled operand, and those of the partial sums.
    down_column = u_sum * math.sqrt(batch.q.shape[2] * group / (NARROW_STEP if arithmetic.narrow else 1))
    rounding = u * math.sqrt(2 + max(stores(problem, batch))) + summing + down_column + 2 * roundoffs.k
    weights = (
        own.add_(rounding + arithmetic.partials).mul_(p).add_(underflow, alpha=2).add_(of_parts).mul_(growth)
    )
    difference += spread(size) * delta
    in_scores = in_dp.mul_(growth).addcmul_(weights, difference)
    largest = difference.mul_(p).mul_(growth)
    scaled_first = max(min(1.0, abs(problem.scale)), 2.0**-24)  # dS may be scaled before it is rounded
    lost = 2 * largest.clamp(max=arithmetic.weights.tiny / scaled_first)
    if curvature := sum(feature.curvature(batch.arguments) for feature, _, _ in block.steps):
        lost.addcmul_(largest, score, value=curvature)
    in_raw = lost + (in_scores if exact.slope is None else in_scores * exact.slope.abs())
    for slope in exact.score_slopes.values():
        in_scores = in_scores.add(lost / slope.abs().clamp(min=2.0**-24, max=1))
    return _Errors(weights, in_raw, in_scores, delta, (mean + shared) * growth, growth)
