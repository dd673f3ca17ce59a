"""Scores that trouble a backward pass, which computes exp(score - LSE) with no running maximum."""

import math

from fmha_harness.attention.formats import FP32
from fmha_harness.oracle.draw import Draw, exact_unit
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.problem import Problem

_CHANNELS = 6
_BEYOND_EXP = 112.0
"""fp32's exp overflows at 88.7. Much further out, a score that is rounded anew loses all meaning."""


def _recomputed(draw: Draw) -> Values:
    """Rows shifted down, where a padded key overflows, or up; and one high key, which some rows can't see."""
    q, k = draw.zeros(draw.q_shape), draw.zeros(draw.k_shape)
    unit_score = draw.problem.scale * draw.unit
    size = min(_BEYOND_EXP / unit_score, 1024.0) if unit_score else 1.0
    q[..., -1] = draw.signs(draw.q_shape[:3]) * draw.unit
    k[..., -1] = draw.normal(draw.k_shape[:3])
    if draw.problem.d > 1:
        q[..., 0], k[..., 0] = draw.by_row([-1, 0, -1, 1, 0]) * draw.unit, size
    if draw.problem.d > 2 and draw.group.keys:
        q[..., 1] = draw.by_row([0, 0, 1]) * draw.unit
        k[..., 1].scatter_(2, draw.integers((*draw.k_shape[:2], 1), draw.group.keys), size)
    return Values(q, k, draw.normal(draw.v_shape))


def _exact(draw: Draw) -> Values:
    """Scores near -1,000, 0 and 1,000 that differ by about 1, from a Q and a K that the allowed roundings
    hardly change. Any other rounding on the way to a score then stands out."""
    q, k = draw.zeros(draw.q_shape), draw.zeros(draw.k_shape)
    significand = 2 * math.frexp(abs(draw.unit))[0]
    q[..., -_CHANNELS:] = draw.signs(q[..., -_CHANNELS:].shape) * (draw.unit / 2)
    shape = k[..., -_CHANNELS:].shape
    k[..., -_CHANNELS:] = draw.signs(shape) * significand / 2 ** draw.integers(shape, 4)
    if draw.problem.d > 1:
        q[..., 0], k[..., 0] = draw.by_row([-16, 0, 16, -16, -2]) * draw.unit, 64 * significand
    return Values(q, k, draw.normal(draw.v_shape))


def _can_be_exact(problem: Problem) -> bool:
    """Where a kernel may round its scores, or compute another Q and K, such large ones mean nothing."""
    arithmetic = problem.arithmetic
    is_rounded = (
        arithmetic.narrow or arithmetic.scores or arithmetic.decoding or arithmetic.softmax is not FP32
    )
    is_turned = any(feature.overrides("operand_roundings") for feature in problem.features)
    has_unit = 0.25 <= problem.scale * exact_unit(problem) <= 1
    return problem.case.backward and has_unit and not (is_rounded or is_turned)


EXACT_SCORES = Probe(
    name="exact_scores",
    build=_exact,
    order=76,
    is_hostile=True,
    exact_q=True,
    exact_k=True,
    gradients=True,
    applies=_can_be_exact,
)
RECOMPUTED = Probe(
    name="recomputed",
    build=_recomputed,
    order=75,
    is_hostile=True,
    gradients=True,
    applies=lambda problem: problem.case.backward,
)
