"""IEEE single precision."""

from fmha_harness.attention.format import Format

FORMAT = Format(
    "fp32",
    bits=32,
    largest=3.4028234663852886e38,
    roundoff=2.0**-24,
    tiny=2.0**-126,
    storage="float32",
    precisions={"fp32": "-x-fp32"},
    declared_as=("fp32",),
)
