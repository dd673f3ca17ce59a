"""HiFloat8: a sign, a prefix that says how wide the exponent is, the exponent, and the mantissa."""

import math
from functools import cache

from fmha_harness.attention.format import Encoded, Format, Tensor, torch

_TARGETS = {"hif8": 15.0, "hif8_224": 224.0}
"""The largest values with three and with two mantissa bits: for inputs and weights, and for gradients."""
_NAN = _SIGN = 0x80
_EXPONENT_BITS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}
_INFINITY_SLOT = 1.5 * 2**15
"""What infinity's code would mean as a number. Rounding overflows halfway to it."""


def _magnitude(code: int) -> float:
    bits = f"{code:07b}"
    for prefix, width in _EXPONENT_BITS.items():
        if bits.startswith(prefix):
            exponent, mantissa = bits[len(prefix) : len(prefix) + width], bits[len(prefix) + width :]
            # The exponent is a sign and a magnitude whose leading 1 is not stored.
            power = int(f"1{exponent[1:]}", 2) * (-1 if exponent[0] == "1" else 1) if width else 0
            return math.ldexp(1 + int(mantissa, 2) / 2 ** len(mantissa), power)
    return math.ldexp(1, code - 23) if code else 0.0


@cache
def _tables(device: object) -> tuple[Tensor, Tensor, Tensor]:
    """Each code's value; the positive codes, sorted by value; and the ties between those."""
    magnitudes = torch().tensor([_magnitude(code) for code in range(128)], dtype=torch().float32)
    ordered, codes = magnitudes.sort()
    values = magnitudes.masked_fill(magnitudes == _INFINITY_SLOT, math.inf)
    values = torch().cat([values, -values])
    values[_NAN] = math.nan
    return values.to(device), codes.byte().to(device), ((ordered[:-1] + ordered[1:]) / 2).to(device)


class HiFloat8(Format):
    def codes_of(self, values: Tensor) -> Tensor:
        """To nearest, with ties away from zero. From 40960 the result is infinite."""
        _, ordered_codes, ties = _tables(values.device)
        codes = ordered_codes[torch().bucketize(values.abs().contiguous(), ties, right=True)]
        codes = codes.where((values >= 0) | (codes == 0), codes | _SIGN)  # there is no negative zero
        return codes.masked_fill_(values.isnan(), _NAN)

    def decode(self, codes: Tensor) -> Tensor:
        return _tables(codes.device)[0][codes.long()]

    def quantize(self, values: Tensor, quantizer: str, layout: str) -> Encoded:
        """A scale for each head of each sequence. In the packed layout, one for each sequence."""
        groups = values.float().flatten(1 if layout == "thd" else 2)
        largest = groups.abs().amax(-1) if groups.shape[-1] else groups.sum(-1)
        scale = largest / _TARGETS[quantizer]
        scale = scale.where(scale.isfinite() & (scale > 0), 1)
        codes = self.encode(groups / scale[..., None])
        decoded = self.decode(codes) * scale[..., None]
        shown = scale if layout == "thd" else scale[..., None, None]
        return Encoded(codes.view(values.shape), decoded.view(values.shape), shown)


FORMAT = HiFloat8(
    "hif8",
    bits=8,
    largest=32768.0,
    roundoff=2.0**-4,
    tiny=2.0**-23,
    storage="uint8",
    precisions={"hif8": "-x-hif8"},
    declared_as=("hif8",),
    quantizers=dict.fromkeys(_TARGETS, ("bhsd", "thd")),
    target=15.0,
    tapers=((2.0**-3, 2.0**-4), (2.0**-7, 2.0**-3), (2.0**-15, 0.25)),
)
