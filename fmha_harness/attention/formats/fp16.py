"""IEEE half precision. `fp16` also sums in it, and `fp16_fp32` sums in fp32."""

from fmha_harness.attention.format import Format

FORMAT = Format(
    "fp16",
    bits=16,
    largest=65504.0,
    roundoff=2.0**-11,
    tiny=2.0**-25,
    storage="float16",
    precisions={"fp16": "-fp16", "fp16_fp32": "-fp16-fp32"},
    declared_as=("fp16_fp32", "fp16"),
)
