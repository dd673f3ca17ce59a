"""MXFP4: e2m1 codes, and for each 32 channels a power of two, as a uint8 exponent with a bias of 127."""

import math
from functools import partial

from fmha_harness.attention.cache_format import CacheFormat, in_blocks, times_blocks
from fmha_harness.attention.format import Tensor, torch
from fmha_harness.attention.formats.e2m1 import FORMAT as E2M1

_BLOCK, _BIAS, _NAN = 32, 127, 255


def _encode(values: Tensor, limit: float = 8.0) -> tuple[Tensor, Tensor]:
    """The scale is the least that brings a block below `limit`. From 6 up, values saturate."""
    blocks, largest = in_blocks(values, _BLOCK)
    exponents = torch().frexp(largest.double() / limit).exponent.where(largest > 0, -_BIAS)
    scales = (exponents.clamp(-_BIAS, _BIAS) + _BIAS).where(largest.isfinite(), _NAN).byte()
    return E2M1.encode((blocks / _powers(scales)[..., None]).flatten(-2)), scales


def _decode(codes: Tensor, scales: Tensor) -> Tensor:
    return times_blocks(E2M1.decode(codes), _powers(scales), _BLOCK)


def _powers(scales: Tensor) -> Tensor:
    return (scales.double() - _BIAS).exp2().float().where(scales != _NAN, math.nan)


MXFP4 = CacheFormat(
    name="mxfp4",
    encode=_encode,
    decode=_decode,
    block_scales=True,
    head_size_multiple=_BLOCK,
    # OCP's rule is the default. Others round the block's largest value first, or never saturate.
    other_encodings=(partial(_encode, limit=7.0), partial(_encode, limit=math.nextafter(6.0, 7.0))),
)
