"""bfloat16: fp32's range, with 7 bits of mantissa."""

from fmha_harness.attention.format import Format

FORMAT = Format(
    "bf16",
    bits=16,
    largest=3.3895313892515355e38,
    roundoff=2.0**-8,
    tiny=2.0**-126,
    storage="bfloat16",
    precisions={"bf16": "-bf16"},
    declared_as=("bf16",),
)
