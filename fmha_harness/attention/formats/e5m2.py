"""The 8-bit float with 2 bits of mantissa: the upper byte of an fp16."""

from fmha_harness.attention.format import BLOCK_QUANTIZERS, Format

FORMAT = Format(
    "e5m2",
    bits=8,
    largest=57344.0,
    roundoff=2.0**-3,
    tiny=2.0**-17,
    storage="float8_e5m2",
    precisions={"e5m2": "-x-e5m2"},
    declared_as=("e5m2",),
    quantizers=BLOCK_QUANTIZERS,
)
