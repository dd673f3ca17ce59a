"""Scores far from zero: shifted, rising and falling, or huge at one key."""

import math
from functools import partial

from torch import Tensor

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values

_MODERATE, _EXTREME = 0.25, 256.0
"""Q's part in a shift. Against a key of 1024 they give about 200, where exp overflows in fp32, and
200,000, which is beyond fp16 and beyond the constants that kernels use for minus infinity."""


def _small_integers(draw: Draw) -> tuple[Tensor, Tensor]:
    return draw.exact_q(), draw.whole_numbers(draw.k_shape, 2)


def _sizes(draw: Draw) -> tuple[float, float]:
    """Of Q and K for the largest shift that a correct kernel can hold."""
    if draw.problem.arithmetic.narrow:
        return _MODERATE, 256.0
    if not draw.problem.arithmetic.scores:
        return _EXTREME, 1024.0
    room = draw.problem.format.largest / (2048 * abs(draw.unit) * max(1, abs(draw.problem.scale)))
    return min(_EXTREME, 2.0 ** math.floor(math.log2(room))), 1024.0


def _shift(sign: float, draw: Draw) -> Values:
    """One channel moves all of a row's scores. Some rows stay, in case the maximum is shared among rows."""
    (q, k), (q_size, k_size) = _small_integers(draw), _sizes(draw)
    shift = draw.by_row([_MODERATE, q_size, _MODERATE, q_size, 0.0])
    # With few terms, even the extreme sums are nearly exact in fp32.
    q[..., 2:] *= (shift < _EXTREME)[..., None]
    q[..., 1:2] = q[..., 1:2].sign() * draw.unit
    if draw.problem.arithmetic.scores:  # rounding so large a score is harmless only if all are equal
        q[..., 1:] *= (shift == 0)[..., None]
    q[..., 0], k[..., 0] = sign * draw.unit * shift, k_size
    return Values(q, k, draw.normal(draw.v_shape))


def _ramp(draw: Draw) -> Values:
    """Scores climb over two thirds of the keys and then fall, or the reverse, at a rate for each row."""
    q, k = _small_integers(draw)
    along = draw.indices(draw.group.keys) / max(draw.group.keys - 1, 1)
    k[..., 0] = (along * 1.5).minimum((1 - along) * 1.5 + 0.5) * 64 - 32
    rates = [0.25, -0.25, 0.5] if draw.problem.arithmetic.narrow else [0.25, -1, 4, -0.25, 1, 0.0625, -4]
    q[..., 0] = draw.by_row(rates) * draw.unit
    return Values(q, k, draw.normal(draw.v_shape))


def _hidden(draw: Draw) -> Values:
    """One key of each head has a huge score and a large value. Rows that can't see it must not feel it."""
    (q, k), (q_size, k_size) = _small_integers(draw), _sizes(draw)
    v = draw.normal(draw.v_shape, min(1.0, draw.loudest_value))
    q[..., 0], k[..., 0] = draw.by_row([q_size, _MODERATE, q_size]) * draw.unit, 0
    if keys := draw.group.keys:
        heads = (*draw.k_shape[:2], 1, 1)
        anywhere, place = draw.integers(heads, keys), draw.integers(heads, 3)
        key = anywhere.masked_fill(place == 0, 0).masked_fill(place == 1, keys - 1)
        if draw.group.queries:  # however few the rows, one that can't see the key has a huge score for it
            key[0, 0] = _unseen_by_first_row(draw, key[0, 0])
            q[0, 0, 0, 0] = q_size * draw.unit
        k.scatter_(2, key, k_size)
        v.scatter_(2, key.expand(*heads[:3], draw.problem.dv), min(draw.loudest_value, 4096.0))
    return Values(q, k, v)


def _unseen_by_first_row(draw: Draw, key: Tensor) -> Tensor:
    """This key, or another if the row sees this one but not all."""
    keys, seen = draw.group.keys, draw.tile(draw.indices(1)).visible()
    seen = seen[(0,) * (seen.dim() - 1)]
    other = draw.uniform((keys,), 0, 1).masked_fill_(seen, -1).argmax()
    return key.where(~seen[key] | seen.all(), other)


SHIFT_UP = Probe(name="shift_up", build=partial(_shift, 1.0), order=40, is_hostile=True, exact_q=True)
SHIFT_DOWN = Probe(name="shift_down", build=partial(_shift, -1.0), order=50, is_hostile=True, exact_q=True)
RAMP = Probe(name="ramp", build=_ramp, order=60, is_hostile=True, exact_q=True)
HIDDEN = Probe(name="hidden", build=_hidden, order=70, is_hostile=True, exact_q=True)
