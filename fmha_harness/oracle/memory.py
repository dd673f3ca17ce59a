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
FAR = 1 << 31
"""The offset, in elements, that a 32-bit index can't reach."""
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


def far_strides(shape: Sequence[int]) -> list[int]:
    """The last slice of the outermost axis lies beyond 2^31, though each stride may fit in 32 bits."""
    strides = contiguous_strides(shape)
    axis = next((axis for axis, size in enumerate(shape[:-1]) if size > 1), None)
    if axis is not None:
        strides[axis] = max(strides[axis], (FAR // (shape[axis] - 1) // _ALIGNMENT + 1) * _ALIGNMENT)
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
        self._padding = POISON_BITS
        self._written: tuple[Tensor, Tensor] | None = None
        # The gigabytes between far slices are left alone, so on a CPU they take no memory.
        sparse = extent > FAR and extent > 4 * math.prod(shape)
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
        if self._padding != POISON_BITS and self._skipped:
            bits(self.view)[0].fill_(POISON_BITS)

    def pad_with(self, padding: int) -> None:
        """The bits in a cache's unused slots. Page 0 has them even where it is skipped, since a kernel may
        load it in place of a page past its table."""
        self._padding = padding
        if padding != POISON_BITS and self._skipped:
            bits(self.view)[0].fill_(padding)

    def fill(self, values: Tensor) -> None:
        self._values = bits(values.to(self._buffer.device))
        self._live.copy_(self._values)

    def expect_writes(self, values: Tensor, slack: Tensor) -> None:
        """What the tensor must hold after a call: these bits or, where the slack is above 0, nearly this
        value."""
        self._written = bits(values.to(self._buffer.device)), slack.to(self._buffer.device)

    def reset(self) -> None:
        """Undoes what a call was meant to write."""
        if self._written and self._values is not None:
            self._live.copy_(self._values)

    def negate(self) -> None:
        """Flips every sign bit in place, poisoned slots of a cache aside."""
        assert self._values is not None
        self._values = _negated(self._values)
        self._written = self._written and (_negated(self._written[0]), self._written[1])
        self._live.copy_(self._values)

    def take_over(self, other: Guarded) -> None:
        """Holds another tensor's contents, at its own start. Indices beyond them stay, so that they stay
        valid."""
        if self._values is None or other._values is None:
            return
        corner = tuple(map(slice, other._values.shape))

        def embedded(values: Tensor, around: Tensor) -> Tensor:
            around[corner] = values
            return around

        rest = torch.full_like(self._live, other._padding) if self.view.is_floating_point() else self._values
        self.fill(embedded(other._values, rest.clone()))
        if other._written:
            values, slack = other._written
            self.expect_writes(embedded(values, rest.clone()), embedded(slack, slack.new_zeros(rest.shape)))

    def check_unchanged(self) -> None:
        if self._written:
            self._check_written(*self._written)
        elif self._values is not None and not same_bits(self._live, self._values):
            changed = int((self._live != self._values).sum())
            raise Fault("input", f"the kernel changed {changed} elements of its input {self.name}")

    def restore(self) -> bool:
        """Undoes the kernel's changes to an input. Returns False for one that it was to write."""
        if self._written or self._values is None:
            return False
        self._live.copy_(self._values)
        return True

    def _check_written(self, values: Tensor, slack: Tensor) -> None:
        found, wanted = self._live.view(self.view.dtype), values.view(self.view.dtype)
        wrong = (self._live != values) & ~((slack > 0) & ((found.float() - wanted.float()).abs() <= slack))
        if wrong.any():
            is_stray = bool((stray := wrong & (slack == 0)).any())
            index = tuple((stray if is_stray else wrong).nonzero()[0].tolist())
            duty = "have stayed" if is_stray else "be"
            raise Fault(
                "input" if is_stray else "cache",
                f"after the call, {int(wrong.sum())} elements of the cache {self.name} are wrong; "
                f"{self.name}{list(index)} is {float(found[index]):.6g}, but "
                f"should {duty} {float(wanted[index]):.6g}",
            )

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
