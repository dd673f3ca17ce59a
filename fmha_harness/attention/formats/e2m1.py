"""The 4-bit float of NVFP4 and MXFP4: 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Two share a byte, the first low."""

from itertools import pairwise

from fmha_harness.attention.format import Format, Tensor, torch

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_TIES = [(low + high) / 2 for low, high in pairwise(_MAGNITUDES)]
_SIGN = 8


class E2M1(Format):
    def codes_of(self, values: Tensor) -> Tensor:
        """To nearest, with ties to even. There is no NaN, which becomes 0."""
        size, ties = values.nan_to_num(0).abs().contiguous(), values.new_tensor(_TIES)
        down, up = (torch().bucketize(size, ties, right=right) for right in (False, True))
        nibbles = (down.where(down % 2 == 0, up) + _SIGN * values.signbit()).byte()
        return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

    def decode(self, codes: Tensor) -> Tensor:
        sizes = torch().tensor(_MAGNITUDES, dtype=torch().float32, device=codes.device)
        nibbles = torch().stack([codes & 0xF, codes >> 4], -1).flatten(-2)
        return torch().cat([sizes, -sizes])[nibbles.int()]


FORMAT = E2M1("e2m1", bits=4, largest=6.0, roundoff=0.25, tiny=0.25, storage="uint8", packing=2)
