"""Integers from -127 to 127."""

from fmha_harness.attention.format import Format

FORMAT = Format(
    "int8",
    bits=8,
    largest=127.0,
    roundoff=0.5 / 127,
    tiny=0.5,
    storage="int8",
    precisions={"int8": "-int8"},
    declared_as=("int8",),
    is_for_caches=True,
    is_integer=True,
)
