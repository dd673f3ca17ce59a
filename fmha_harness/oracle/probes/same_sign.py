"""V keeps its sign along the keys, so that a biased rounding or a narrow sum can't cancel."""

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values


def _same_sign(draw: Draw) -> Values:
    # Each channel has a level of its own, so that the outputs' rounding errors are independent.
    channels = (*draw.v_shape[:2], 1, draw.problem.dv)
    level = draw.signs(channels) * 2 ** draw.uniform(channels, -2, 0) * min(draw.loudest_value, 128.0)
    return Values(draw.exact_q(), draw.normal(draw.k_shape), draw.uniform(draw.v_shape, 0.5, 1.5).mul_(level))


SAME_SIGN = Probe(name="same_sign", build=_same_sign, order=30, exact_q=True, tests_bias=True, gradients=True)
