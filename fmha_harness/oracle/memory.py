"""Tensors inside poisoned buffers, so that a stray read spoils the result and a stray write shows."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from fmha_harness.calling import POISON
from fmha_harness.devices.memcheck import has_guard_bands
from fmha_harness.oracle.fault import Fault

POISON_BITS = -1
"""An element that is all poison, as `bits` shows it."""
_SPARSE = 1 << 31
"""From so many elements, a buffer that is mostly gaps is not filled."""
_ALIGNMENT = 256
_LARGEST_BAND = 1 << 16
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """Equal NaNs compare equal this way."""
    return tensor.view(_BITS[tensor.element_size()])


def same_bits(one: Tensor, other: Tensor) -> bool:
    """On a CPU, `torch.equal` takes five times as long."""
    return not one.numel() or not any((bits(one) ^ bits(other)).aminmax())


def contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]


def scattered_strides(shape: Sequence[int], draw: random.Random) -> list[int]:
    """Any order of the outer axes, with gaps. Rows stay as aligned as they were, as GPU kernels need."""
    strides, extent = [1] * len(shape), shape[-1] + draw.choice((0, 16, 32))
    for axis in draw.sample(range(len(shape) - 1), len(shape) - 1):
        strides[axis] = extent
        extent *= shape[axis] + draw.randint(1, 2)
    return strides


def far_strides(shape: Sequence[int], far: int) -> list[int]:
    """The last slice of the outermost axis lies beyond `far`, though each stride may fit in 32 bits."""
    strides = contiguous_strides(shape)
    axis = next((axis for axis, size in enumerate(shape[:-1]) if size > 1), None)
    if axis is not None:
        strides[axis] = max(strides[axis], (far // (shape[axis] - 1) // _ALIGNMENT + 1) * _ALIGNMENT)
    return strides


class Guarded:
    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int],
        *,
        skipped: int = 0,
        twin_at: int = 0,
    ) -> None:
        """`view` starts poisoned. It has `skipped` more slices at its start, which are never touched.

        `twin_at` leaves room for a second tensor of this form, so many elements further on.
        """
        self.name, self._skipped, self._twin_at = name, skipped, twin_at
        whole = (shape[0] + skipped, *shape[1:])
        extent = (
            twin_at
            + 1
            + sum((size - 1) * stride for size, stride in zip(whole, strides, strict=True) if size)
        )
        row = (strides[-2] if len(strides) > 1 else 1) * dtype.itemsize
        band, size = 0, extent * dtype.itemsize
        if has_guard_bands(device.type):
            band, size = _round_up(min(128 * row, _LARGEST_BAND)), _round_up(size)
        self._buffer = torch.empty(2 * band + size, dtype=torch.uint8, device=device)
        self.view = self._buffer.view(dtype).as_strided(whole, tuple(strides), band // dtype.itemsize)
        self._live = bits(self.view)[skipped:]
        self._values: Tensor | None = None
        self._padding: Tensor | None = None
        self._writable: Tensor | None = None
        # The gigabytes between far slices are left alone, so on a CPU they take no memory.
        sparse = skipped or (extent > _SPARSE and extent > 4 * math.prod(shape))
        bands = (self._buffer[:band], self._buffer[-band:]) if band else ()
        self._poisoned = bands if sparse else (self._buffer,)
        for part in self._poisoned:
            part.fill_(POISON)
        if sparse:
            self.poison()

    def twin(self, name: str) -> Guarded:
        other = copy.copy(self)
        other.name, other._values = name, None
        other.view = self.view.as_strided(
            self.view.shape, self.view.stride(), int(self.view.storage_offset()) + self._twin_at
        )
        other._live = bits(other.view)[self._skipped :]
        return other

    def poison(self) -> None:
        self._live.fill_(POISON_BITS)
        if self._padding is not None and self._skipped:
            bits(self.view)[0].fill_(POISON_BITS)

    def pad_with(self, padding: Tensor | None) -> None:
        """The bits in a cache's unused slots, unless they are poison. Page 0 has them even where it is
        skipped, since a kernel may load it in place of a page past its table."""
        self._padding = padding
        if padding is not None and self._skipped:
            bits(self.view)[0].copy_(padding)

    def fill(self, values: Tensor, writable: Tensor | None = None) -> None:
        """`writable` marks the elements that the kernel is to write."""
        self._values = bits(values.to(self._buffer.device))
        self._writable = None if writable is None else writable.to(self._buffer.device)
        self._live.copy_(self._values)

    def contents(self) -> Tensor:
        """Without the skipped slices."""
        return self._live.view(self.view.dtype)

    def reset(self) -> None:
        """Undoes what a call was meant to write."""
        if self._writable is not None and self._values is not None:
            self._live.copy_(self._values)

    def negate(self) -> None:
        """Flips every sign bit in place, poisoned slots of a cache aside."""
        assert self._values is not None
        self._values = _negated(self._values)
        self._live.copy_(self._values)

    def take_over(self, other: Guarded) -> None:
        """Holds another tensor's contents, at its own start. Indices beyond them stay, so that they stay
        valid."""
        if self._values is None or other._values is None:
            return
        corner, values, writable = tuple(map(slice, other._values.shape)), self._values.clone(), None
        if self.view.is_floating_point():
            values[...] = POISON_BITS if other._padding is None else other._padding
        values[corner] = other._values
        if other._writable is not None:
            writable = torch.zeros_like(values, dtype=torch.bool)
            writable[corner] = other._writable
        self.fill(values, writable)

    def check_unchanged(self) -> None:
        if self._values is None or (self._writable is None and same_bits(self._live, self._values)):
            return
        changed = self._live != self._values
        if self._writable is None:
            raise Fault("input", f"the kernel changed {int(changed.sum())} elements of its input {self.name}")
        if (stray := changed & ~self._writable).any():
            index = tuple(stray.nonzero()[0].tolist())
            found, before = (float(part.view(self.view.dtype)[index]) for part in (self._live, self._values))
            held = "a NaN of the kernel's" if math.isnan(found) else f"{found:.6g}"
            raise Fault(
                "input",
                f"the kernel changed {int(stray.sum())} elements of the cache {self.name} outside the new "
                f"keys' slots; {self.name}{list(index)} was {before:.6g}, and is now {held}",
            )

    def restore(self) -> bool:
        """Undoes the kernel's changes to an input. Returns False for one that it was to write."""
        if self._writable is not None or self._values is None:
            return False
        self._live.copy_(self._values)
        return True

    def check_surroundings(self) -> None:
        """This ends the tensor's use: it is poisoned again, so that all of the buffer must be poison."""
        self.poison()
        for part in self._poisoned:
            if int(part.min()) != POISON:
                written = int((part != POISON).sum())
                raise Fault("guard", f"the kernel wrote {written} bytes outside of {self.name}")


def _negated(values: Tensor) -> Tensor:
    return values.where(values == POISON_BITS, values ^ torch.iinfo(values.dtype).min)


def _round_up(size: int) -> int:
    return (size // _ALIGNMENT + 1) * _ALIGNMENT
