"""Integers from -7 to 7, two to a byte, the first in the low bits. Only a KV cache has it."""

from fmha_harness.attention.format import Format, Tensor, torch


class Int4(Format):
    def codes_of(self, values: Tensor) -> Tensor:
        nibbles = values.char().view(self.dtype) & 0xF
        return nibbles[..., 0::2] | nibbles[..., 1::2] << 4

    def decode(self, codes: Tensor) -> Tensor:
        signed = codes.view(torch().int8)
        return torch().stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2).float()


FORMAT = Int4(
    "int4",
    bits=4,
    largest=7.0,
    roundoff=0.5 / 7,
    tiny=0.5,
    storage="uint8",
    is_for_caches=True,
    is_integer=True,
    packing=2,
)
