"""The element types of TTIR, as NumPy arrays.

A float of fewer than 32 bits is held as a float32 with the same value. torch converts, since NumPy lacks most
of those types and is slow with the other. Integers have no sign in TTIR, and are held as signed ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

Array = npt.NDArray[Any]

_NATIVE: dict[str, Any] = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f32": np.float32,
    "f64": np.float64,
}
_NARROW = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
    "f8E4M3FNUZ": torch.float8_e4m3fnuz,
    "f8E5M2FNUZ": torch.float8_e5m2fnuz,
}
BITS: dict[int, Any] = {1: np.int8, 2: np.int16, 4: np.int32, 8: np.int64}
"""By the size of an element, the type in which its bits are moved."""


def is_known(element: str) -> bool:
    return element in _NATIVE or element in _NARROW


def is_narrow(element: str) -> bool:
    return element in _NARROW


def held_as(element: str) -> Any:
    return _NATIVE.get(element, np.float32)


@cache
def size_of(element: str) -> int:
    return _NARROW[element].itemsize if element in _NARROW else int(np.dtype(_NATIVE[element]).itemsize)


def unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def as_tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(values if values.flags.writeable else values.copy())


def decode(bits: Array, element: str) -> Array:
    if element not in _NARROW:
        return bits.astype(bool) if element == "i1" else bits.view(np.dtype(_NATIVE[element]))
    if bits.itemsize == 1:
        return _values_of_bytes(element).take(bits.view(np.uint8))
    return as_tensor(bits).view(_NARROW[element]).float().numpy()


def encode(values: Array, element: str) -> Array:
    """The bits of values that the type can hold."""
    if element not in _NARROW:
        return values.view(f"i{values.itemsize}")
    if element == "bf16":  # torch would give every NaN the same bits
        return np.asarray(values.view(np.int32) >> 16, np.int16)
    narrow = as_tensor(values).to(_NARROW[element])
    return narrow.view(torch.int8 if narrow.itemsize == 1 else torch.int16).numpy()


@cache
def rounding(element: str) -> Callable[[Array], Array]:
    """To the nearest value of the type. As on a GPU, 8-bit floats saturate, and the others overflow."""
    if element not in _NARROW:
        dtype = _NATIVE[element]
        return lambda values: values.astype(dtype, copy=False)
    narrow = _NARROW[element]
    if narrow.itemsize == 2:
        return lambda values: as_tensor(values).to(narrow).float().numpy()
    largest = torch.finfo(narrow).max
    return lambda values: decode(encode(values.clip(-largest, largest), element), element)


def round_towards_zero(values: Array, element: str) -> Array:
    nearest = rounding(element)(values)
    bits = encode(nearest, element)
    return decode(bits - (abs(nearest) > abs(values)).astype(bits.dtype), element)


@cache
def _values_of_bytes(element: str) -> Array:
    return torch.arange(256, dtype=torch.uint8).view(_NARROW[element]).float().numpy()
