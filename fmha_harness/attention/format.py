"""A number format, with its encoding, its packing and its scales. Each is a file in formats/."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from fmha_harness.errors import HarnessError

Tensor = Any
"""torch's. A dry run reads the formats too, and must not import torch."""


def torch() -> Any:
    """For code that has been given a tensor, so that torch is imported already."""
    return import_module("torch")


class Encoded(NamedTuple):
    data: Tensor
    decoded: Tensor
    """What `data` and `scale` stand for. The reference works from it."""
    scale: float | Tensor
    block_scales: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Format:
    """As it stands, a floating-point type that torch has. Derive from it for another encoding."""

    name: str
    bits: int
    largest: float
    roundoff: float
    """The largest relative error of rounding a normal number. For an integer type, relative to `largest`."""
    tiny: float
    """The largest absolute error of rounding a number too small for `roundoff` to hold."""
    storage: str
    """The name of the torch type that holds it."""
    precisions: Mapping[str, str] = field(default_factory=dict)
    """The values of a case's `precision` that put Q, K and V in this format, each with its flag."""
    declared_as: tuple[str, ...] = ()
    """Those of them that `@kernel(precisions=...)` takes."""
    is_for_caches: bool = False
    """Whether a KV cache may have this format beside a 16-bit Q."""
    is_integer: bool = False
    packing: int = 1
    """How many values share an element of `storage`."""
    quantizers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Those that it takes with several scales to a tensor, each with the layouts that can hold the scales."""
    target: float | None = None
    """What a quantizer scales the largest magnitude to, where that is not `largest`."""
    tapers: tuple[tuple[float, float], ...] = ()
    """Below each magnitude, the roundoff grows by this much."""

    @property
    def full_scale(self) -> float:
        return self.target or self.largest

    @property
    def dtype(self) -> Any:
        return getattr(torch(), self.storage)

    def encode(self, values: Tensor) -> Tensor:
        """Rounds to nearest, and saturates: what torch does with an overflow depends on its version."""
        if self.packing > 1 and values.shape[-1] % self.packing:
            raise HarnessError(
                f"{self.name} packs {self.packing} values in a byte, so the last size must be a multiple of "
                f"{self.packing}; got {values.shape[-1]}"
            )
        values = values.float().clamp(-self.largest, self.largest)
        return self.codes_of(values.nan_to_num(0).round() if self.is_integer else values)

    def codes_of(self, values: Tensor) -> Tensor:
        """Of float32 values that are within the format's range."""
        return values.to(self.dtype)

    def decode(self, codes: Tensor) -> Tensor:
        """As float32, which holds every format's values exactly."""
        return codes.float()

    def round(self, values: Tensor) -> Tensor:
        return self.decode(self.encode(values))

    def quantize(self, values: Tensor, quantizer: str, layout: str) -> Encoded:
        """Of [batch, heads, length, dim], for a quantizer that belongs to this format alone."""
        raise NotImplementedError


BLOCK_QUANTIZERS = dict.fromkeys(("blockwise", "mxfp8", "mxfp8_ocp"), ("bhsd",))
"""These give a scale to each block of a matmul's sum, and work for any floating-point format."""
