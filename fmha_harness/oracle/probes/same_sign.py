"""V keeps its sign along the keys, or turns it once, so that a biased rounding or a narrow sum stands out."""

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values


def _same_sign(draw: Draw) -> Values:
    # Each channel has a level of its own, so that the outputs' rounding errors are independent.
    channels = (*draw.v_shape[:2], 1, draw.problem.dv)
    level = draw.signs(channels) * 2 ** draw.uniform(channels, -2, 0) * min(draw.loudest_value, 128.0)
    return Values(draw.exact_q(), draw.normal(draw.k_shape), draw.uniform(draw.v_shape, 0.5, 1.5).mul_(level))


def _opposed(draw: Draw) -> Values:
    """The two halves of the keys cancel, so the output is far smaller than any partial one."""
    q, k, v = _same_sign(draw)[:3]
    v[:, :, draw.group.keys // 2 :].neg_()
    return Values(q, k / 2, v)


OPPOSED = Probe(name="opposed", build=_opposed, order=31, is_hostile=True, exact_q=True, on_request=True)
SAME_SIGN = Probe(name="same_sign", build=_same_sign, order=30, exact_q=True, tests_bias=True, gradients=True)
