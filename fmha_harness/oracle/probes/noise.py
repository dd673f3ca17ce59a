"""Normal noise: plain, in strided views, at huge offsets, and near the ends of the format's range."""

from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values


def _noise(draw: Draw) -> Values:
    return Values(draw.noise_q(), draw.normal(draw.k_shape), draw.normal(draw.v_shape))


def _extremes(draw: Draw) -> Values:
    """The same scores from a large Q and a small K, and channels of V from tiny to huge.

    Exposes a detour through a format of less range, and an output that is flushed or clamped.
    """
    q, k, v = _noise(draw)[:3]
    wide = draw.problem.format.largest > 1e30 and not draw.problem.arithmetic.narrow
    gain, quietest = (2.0**24, 2.0**-40) if wide else (16.0, 2.0**-14)
    loudest = draw.loudest_value / 4
    sizes = quietest * (loudest / quietest) ** (draw.indices(draw.problem.dv) % 4 / 3)
    if not draw.group.keys:  # then Q must not matter, however large
        q = draw.zeros(draw.q_shape) + 1024 / max(1, abs(draw.problem.scale))
    return Values(q * gain, k / gain, v * sizes.flip(0))


NOISE = Probe(
    name="noise", build=_noise, order=0, repeats=True, tests_promises=True, gradients=True, always=True
)
STRIDED = Probe(name="strided", build=_noise, order=80, memory="strided", repeats=True, gradients=True)
EXTREMES = Probe(
    name="extremes",
    build=_extremes,
    order=90,
    is_hostile=True,
    gradients=True,
    applies=lambda problem: "quantizes" not in problem.arguments,
)
FAR, FARTHER = (
    Probe(name=name, build=_noise, order=100, memory=name, on_request=True, gradients=True)
    for name in FAR_PROBES
)
