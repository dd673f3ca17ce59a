"""How a quantized KV cache holds one key or value: its codes, its scales, and their order in a page."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fmha_harness.attention.format import Format, Tensor, torch
from fmha_harness.errors import HarnessError

OWN = "own_"
"""In a case, the name of a user's format follows this."""
_LEAST_SCALE = 2.0**-126


class Stored(NamedTuple):
    data: Tensor
    block_scales: Tensor | None = None


class CacheLimits(NamedTuple):
    """What the search must know of a format. It is plain data, so it can leave the kernel's process."""

    name: str
    has_scale: bool
    has_block_scales: bool
    is_paged: bool
    head_size_multiple: int
    page_size_multiple: int
    mla_dims: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class CacheFormat:
    """A format for `@kernel(kv_precisions=...)`. The manual's table is made from these lines:

    name: In lower-case letters, digits and underscores
    encode: From float32 `[rows, dim]` to `[rows, n]`, or to that and its block scales. It saturates
    decode: From what `encode` returns, back to `[rows, dim]`
    largest: If it is given, there are a `k_scale` and a `v_scale` too, which bring the largest value to this
    block_scales: Whether `encode` returns scales, which are passed as `k_block_scales` and `v_block_scales`
    page_order: From a parameter's name and a page of it, `[page_size, heads, n]`, to that page as stored
    head_size_multiple, page_size_multiple: What those sizes must be multiples of
    mla_dims: The one `(d, dv)` that it holds, with V as the start of K
    other_encodings: Further functions like `encode`, which an append may follow instead
    headroom: A `k_scale` may be so many times what its values need, so that scales can differ
    """

    name: str
    encode: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]]
    decode: Callable[..., Tensor]
    largest: float | None = None
    block_scales: bool = False
    page_order: Callable[[str, Tensor], Tensor] | None = None
    head_size_multiple: int = 1
    page_size_multiple: int = 1
    mla_dims: tuple[int, int] | None = None
    other_encodings: Sequence[Callable[[Tensor], Any]] = ()
    headroom: float = 4.0

    def __post_init__(self) -> None:
        def is_size(value: object) -> bool:
            return type(value) is int and value > 0

        def is_above(value: object, least: float) -> bool:
            return isinstance(value, int | float) and least < value < float("inf")

        pair, others = self.mla_dims, self.other_encodings
        is_pair = (
            isinstance(pair, tuple) and len(pair) == 2 and all(map(is_size, pair)) and pair[0] >= pair[1]
        )
        for field, holds, wanted in (
            ("name", isinstance(self.name, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,39}", self.name), _NAME),
            ("encode", callable(self.encode), "a function"),
            ("decode", callable(self.decode), "a function"),
            ("largest", self.largest is None or is_above(self.largest, 0), "a number above 0"),
            ("block_scales", isinstance(self.block_scales, bool), "True or False"),
            ("page_order", self.page_order is None or callable(self.page_order), "a function"),
            ("head_size_multiple", is_size(self.head_size_multiple), "a whole number above 0"),
            ("page_size_multiple", is_size(self.page_size_multiple), "a whole number above 0"),
            ("mla_dims", pair is None or is_pair, "a pair (d, dv), with dv at most d"),
            ("other_encodings", isinstance(others, tuple | list) and all(map(callable, others)), "functions"),
            ("headroom", is_above(self.headroom, 1), "a number above 1"),
        ):
            if not holds:
                raise self.malformed(f"{field} must be {wanted}; got {getattr(self, field)!r:.80}")

    @property
    def limits(self) -> CacheLimits:
        return CacheLimits(
            self.name,
            self.largest is not None,
            self.block_scales,
            self.page_order is not None,
            self.head_size_multiple,
            self.page_size_multiple,
            self.mla_dims,
        )

    def malformed(self, problem: str) -> HarnessError:
        return HarnessError(f"the cache format {self.name!r:.60} is malformed: its {problem}")

    def store(self, values: Tensor) -> Stored:
        """Of values that have been divided by their scale."""
        parts = self.encode(_as_rows(values.float()))
        return Stored(*(_shaped(part, values) for part in (parts if isinstance(parts, tuple) else [parts])))

    def load(self, stored: Stored) -> Tensor:
        parts = map(_as_rows, stored[: 1 + self.block_scales])
        return _shaped(self.decode(*parts).float(), stored.data)

    def token_scales(self, values: Tensor) -> Tensor:
        """[..., 1]: those that an append writes, where each token has its own."""
        return (values.float().abs().amax(-1, keepdim=True) / self.largest).clamp(min=_LEAST_SCALE)

    def round(self, values: Tensor, scale: Tensor | float) -> Tensor:
        return self.load(self.store(values.float() / scale)) * scale

    def places(self, name: str, page: Sequence[int]) -> Tensor | None:
        """For each element of a stored page of this shape, its flat index in plain order."""
        if not self.page_order:
            return None
        plain = torch().arange(torch().Size(page).numel(), device="cpu")
        order = self.page_order(name, plain.view(*page).clone())
        if not (torch().is_tensor(order) and order.flatten().sort().values.long().equal(plain)):
            raise self.malformed(f"page_order must return each element of a page of {name} once")
        return order.flatten().long()

    def in_stored_order(self, name: str, pages: Tensor) -> Tensor:
        order = self.places(name, pages.shape[1:])
        return pages if order is None else pages.flatten(1)[:, order.to(pages.device)].view(pages.shape)

    def in_plain_order(self, name: str, pages: Tensor) -> Tensor:
        order = self.places(name, pages.shape[1:])
        if order is None:
            return pages
        return pages.flatten(1)[:, order.argsort().to(pages.device)].view(pages.shape)


def _as_rows(tensor: Tensor) -> Tensor:
    """A format's own code always gets one row or more, in one piece of memory."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows.contiguous() if len(rows) else rows.new_zeros(1, rows.shape[1])


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows[: like.shape[:-1].numel()].reshape(*like.shape[:-1], rows.shape[-1])


_NAME = "up to 40 lower-case letters, digits and underscores, with a letter first"


def of_elements(format: Format) -> CacheFormat:
    """One code for each value, and nothing else but `k_scale` and `v_scale`."""
    return CacheFormat(
        name=format.name,
        encode=format.encode,
        decode=format.decode,
        largest=format.full_scale,
        head_size_multiple=format.packing,
        headroom=4.0 if format.bits >= 8 else 2.0,
    )


def in_blocks(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """As [..., blocks, size], and the largest magnitude of each block."""
    blocks = values.unflatten(-1, (values.shape[-1] // size, size))
    return blocks, blocks.abs().amax(-1)


def times_blocks(values: Tensor, scales: Tensor, size: int) -> Tensor:
    return values * scales.repeat_interleave(size, -1)
