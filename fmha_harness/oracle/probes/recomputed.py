"""Scores that trouble a backward pass, which computes exp(score - LSE) with no running maximum."""

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values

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


RECOMPUTED = Probe(
    name="recomputed",
    build=_recomputed,
    order=75,
    is_hostile=True,
    gradients=True,
    applies=lambda problem: problem.case.backward,
)
