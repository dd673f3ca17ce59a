"""The number formats, as plain data. `casts` rounds to them."""

from dataclasses import dataclass

from fmha_harness.attention.parts import Fields


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    largest: float
    roundoff: float
    """The largest relative error of rounding a normal number. For an integer type, relative to `largest`."""
    tiny: float
    """The largest absolute error of rounding a number too small for `roundoff` to hold."""
    storage: str
    """The name of the torch type that holds it."""
    target: float | None = None
    """What a quantizer scales the largest magnitude to, where that is not `largest`."""
    tapers: tuple[tuple[float, float], ...] = ()
    """Below each magnitude, the roundoff grows by this much."""

    @property
    def saving(self) -> float:
        """How many times smaller than fp32."""
        return 32 / self.bits

    @property
    def full_scale(self) -> float:
        return self.target or self.largest

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")


FP32 = Format("fp32", 32, 3.4028234663852886e38, 2.0**-24, 2.0**-126, "float32")
FP16 = Format("fp16", 16, 65504.0, 2.0**-11, 2.0**-25, "float16")
BF16 = Format("bf16", 16, 3.3895313892515355e38, 2.0**-8, 2.0**-126, "bfloat16")
E4M3 = Format("e4m3", 8, 448.0, 2.0**-4, 2.0**-10, "float8_e4m3fn")
E5M2 = Format("e5m2", 8, 57344.0, 2.0**-3, 2.0**-17, "float8_e5m2")
INT8 = Format("int8", 8, 127.0, 0.5 / 127, 0.5, "int8")
INT4 = Format("int4", 4, 7.0, 0.5 / 7, 0.5, "uint8")
HIF8 = Format(
    "hif8",
    8,
    32768.0,
    2.0**-4,
    2.0**-23,
    "uint8",
    15.0,
    ((2.0**-3, 2.0**-4), (2.0**-7, 2.0**-3), (2.0**-15, 0.25)),
)

FORMATS = {format.name: format for format in (FP32, FP16, BF16, E4M3, E5M2, INT8, INT4, HIF8)}


def input_format(precision: str) -> Format:
    """The format of Q, K and V. A precision's second part, as in `fp16_fp32`, is its accumulator."""
    return FORMATS[precision.partition("_")[0]]


def is_quantized(case: Fields) -> bool:
    return input_format(case.precision).bits == 8 or case.kv_precision is not None
