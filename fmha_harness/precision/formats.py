"""The number formats, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    largest: float
    roundoff: float
    """The largest relative error of rounding a normal number."""
    tiny: float
    """The largest absolute error of rounding a number too small for `roundoff` to hold."""
    storage: str
    """The name of the torch type that holds it."""


FP32 = Format("fp32", 32, 3.4028234663852886e38, 2.0**-24, 2.0**-126, "float32")
FP16 = Format("fp16", 16, 65504.0, 2.0**-11, 2.0**-25, "float16")
BF16 = Format("bf16", 16, 3.3895313892515355e38, 2.0**-8, 2.0**-126, "bfloat16")

FORMATS = {format.name: format for format in (FP32, FP16, BF16)}


def input_format(precision: str) -> Format:
    """The format of Q, K and V. A precision's second part, as in `fp16_fp32`, is its accumulator."""
    return FORMATS[precision.partition("_")[0]]
