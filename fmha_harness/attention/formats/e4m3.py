"""The 8-bit float with 3 bits of mantissa, and no infinity."""

from fmha_harness.attention.format import BLOCK_QUANTIZERS, Format

FORMAT = Format(
    "e4m3",
    bits=8,
    largest=448.0,
    roundoff=2.0**-4,
    tiny=2.0**-10,
    storage="float8_e4m3fn",
    precisions={"e4m3": "-e4m3", "e4m3_fp16": "-e4m3-fp16", "e4m3_fp32": "-e4m3-fp32"},
    declared_as=("e4m3",),
    is_for_caches=True,
    quantizers=BLOCK_QUANTIZERS,
)
