"""The ways in which a kernel's 8-bit inputs are made. Every scale here multiplies when decoding."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from fmha_harness.attention.format import Format
from fmha_harness.attention.formats import FP32
from fmha_harness.errors import HarnessError, suggest

BLOCKWISE_BLOCK = 128
MX_BLOCK = 32


@dataclass(frozen=True)
class Quantized:
    data: Tensor
    scale: Tensor
    """float32. It broadcasts against the values, once each entry is repeated `block` times along `axis`."""
    format: Format
    block: int = 1
    axis: int = -1

    def decode(self) -> Tensor:
        return apply_scale(self.format.decode(self.data), self.scale, self.block, self.axis)


def apply_scale(values: Tensor, scale: Tensor | float, block: int | None = None, axis: int = -1) -> Tensor:
    if isinstance(scale, Tensor) and (block or 1) > 1:
        scale = scale.repeat_interleave(block or 1, axis).narrow(axis, 0, values.shape[axis])
    return values * scale


def amax(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def with_scale(values: Tensor, format: Format, scale: float) -> Quantized:
    stored = torch.tensor(scale, dtype=torch.float32, device=values.device)
    return Quantized(format.encode(values.float() / stored), stored, format)


def current_scale(largest: float, format: Format) -> float:
    return max(largest / format.full_scale, FP32.tiny) if 0 < largest < math.inf else 1.0


def current(values: Tensor, format: Format) -> Quantized:
    """One scale, from this very tensor."""
    return with_scale(values, format, current_scale(amax(values), format))


class DelayedScaling:
    """One scale, left by the steps before. The first step is unscaled, and a spike clips."""

    def __init__(
        self, format: Format, *, history: int = 1024, margin: int = 0, algorithm: str = "max"
    ) -> None:
        if algorithm not in ("max", "most_recent"):
            raise HarnessError(
                f"unknown algorithm {algorithm!r}; {suggest(algorithm, ['max', 'most_recent'])}"
            )
        if history < 1:
            raise HarnessError(f"history={history} must be at least 1")
        self.format, self.margin = format, margin
        self.history: deque[float] = deque(maxlen=history if algorithm == "max" else 1)
        self.scale = 1.0

    def __call__(self, values: Tensor) -> Quantized:
        quantized = with_scale(values, self.format, self.scale)
        self.record(amax(values))
        return quantized

    def record(self, step_amax: float) -> None:
        self.history.append(step_amax)
        largest = math.nan if any(map(math.isnan, self.history)) else max(self.history)
        if 0 < largest < math.inf:
            self.scale = 1 / min(self.format.full_scale / largest / 2.0**self.margin, FP32.largest)


def blockwise(values: Tensor, format: Format, *, axis: int = -1, power_of_two: bool = True) -> Quantized:
    """A scale for each 128 values along the axis."""
    largest = _block_amax(values, BLOCKWISE_BLOCK, axis)
    scale = (largest / format.full_scale).clamp(min=FP32.tiny)
    if power_of_two:
        scale = _power_of_two(_ceil_log2(scale))
    return _by_blocks(
        values, format, scale.where((largest > 0) & largest.isfinite(), 1), BLOCKWISE_BLOCK, axis
    )


def mxfp8(values: Tensor, format: Format, *, axis: int = -1, rounding: str = "nvidia") -> Quantized:
    """A power of two for each 32 values. NVIDIA rounds it up; OCP rounds it down, and clips by up to 1/8."""
    if rounding not in ("nvidia", "ocp"):
        raise HarnessError(f"unknown rounding {rounding!r}; {suggest(rounding, ['nvidia', 'ocp'])}")
    largest = _block_amax(values, MX_BLOCK, axis)
    if rounding == "ocp":
        exponent = torch.frexp(largest).exponent - math.frexp(format.largest)[1]
    else:
        exponent = _ceil_log2(largest * (1 / format.largest))
    exponent = exponent.masked_fill(largest == 0, -127).masked_fill(largest.isinf(), 127).clamp(-127, 127)
    return _by_blocks(
        values, format, _power_of_two(exponent).masked_fill(largest.isnan(), math.nan), MX_BLOCK, axis
    )


def _block_amax(values: Tensor, block: int, axis: int) -> Tensor:
    last = values.float().abs().movedim(axis, -1)
    padded = torch.nn.functional.pad(last, (0, -last.shape[-1] % block))
    return padded.reshape(*last.shape[:-1], padded.shape[-1] // block, block).amax(-1).movedim(-1, axis)


def _by_blocks(values: Tensor, format: Format, scale: Tensor, block: int, axis: int) -> Quantized:
    divisor = apply_scale(torch.ones_like(values, dtype=torch.float32), scale, block, axis)
    return Quantized(format.encode(values.float() / divisor), scale, format, block, axis)


def _ceil_log2(values: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(values)
    return exponent - (fraction == 0.5).int()


def _power_of_two(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent.double()).float()
