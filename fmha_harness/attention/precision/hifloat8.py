"""HiFloat8: a sign, a prefix that says how wide the exponent is, the exponent, and the mantissa."""

import math
from functools import cache

import torch
from torch import Tensor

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
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each code's value; the positive codes, sorted by value; and the ties between those."""
    magnitudes = torch.tensor([_magnitude(code) for code in range(128)], dtype=torch.float32)
    ordered, codes = magnitudes.sort()
    values = magnitudes.masked_fill(magnitudes == _INFINITY_SLOT, math.inf)
    values = torch.cat([values, -values])
    values[_NAN] = math.nan
    return values.to(device), codes.to(device, torch.uint8), ((ordered[:-1] + ordered[1:]) / 2).to(device)


def decode(codes: Tensor) -> Tensor:
    return _tables(codes.device)[0][codes.long()]


def encode(values: Tensor) -> Tensor:
    """To nearest, with ties away from zero. It does not saturate: from 40960 the result is infinite."""
    _, ordered_codes, ties = _tables(values.device)
    values = values if values.dtype == torch.float64 else values.float()
    codes = ordered_codes[torch.bucketize(values.abs().contiguous(), ties.to(values.dtype), right=True)]
    codes = torch.where((values < 0) & (codes != 0), codes | _SIGN, codes)  # there is no negative zero
    return codes.masked_fill_(values.isnan(), _NAN)
