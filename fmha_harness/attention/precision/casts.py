"""Rounds to a format and back. Casts clamp first: what torch does with an overflow depends on its version."""

import torch
from torch import Tensor

from fmha_harness.attention.precision import hifloat8
from fmha_harness.attention.precision.formats import HIF8, INT4, Format
from fmha_harness.errors import HarnessError


def encode(values: Tensor, format: Format) -> Tensor:
    """In the format's storage type. int4 has two values to a byte, the first in the low bits."""
    values = values.float().clamp(-format.largest, format.largest)
    if format is HIF8:
        return hifloat8.encode(values)
    if format.is_integer:
        values = values.nan_to_num(0).round()
    if format is not INT4:
        return values.to(getattr(torch, format.storage))
    if values.shape[-1] % 2:
        raise HarnessError(
            f"int4 packs two values in a byte, so the last size must be even; got {values.shape[-1]}"
        )
    nibbles = values.to(torch.int8).view(torch.uint8) & 0xF
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def decode(stored: Tensor, format: Format) -> Tensor:
    """As float32, which holds every format's values exactly."""
    if format is HIF8:
        return hifloat8.decode(stored)
    if format is INT4:
        signed = stored.view(torch.int8)
        return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2).float()
    return stored.float()


def round_to(values: Tensor, format: Format) -> Tensor:
    return decode(encode(values, format), format)
