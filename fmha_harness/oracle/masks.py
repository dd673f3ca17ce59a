"""Which keys a query row sees."""

from collections.abc import Callable

import torch
from torch import Tensor

from fmha_harness.cases.geometry import Masking
from fmha_harness.errors import CaseError, suggest

_LARGEST_DISTINCT = 1 << 24
"""Above this many elements, all heads and sequences share one mask."""


def key_range(masking: Masking, rows: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor]:
    """The first and the last key that each row may see, before any mask given as data."""
    position = rows + (keys - queries)
    first, last = torch.zeros_like(rows), torch.full_like(rows, keys - 1)
    left, right = masking.window or (None, None)
    if masking.causal:
        last = last.minimum(position)
    if left is not None:
        first = first.maximum(position - left)
    if right is not None:
        last = last.minimum(position + right)
    if masking.chunk_size:
        start = position.div(masking.chunk_size, rounding_mode="floor") * masking.chunk_size
        first, last = first.maximum(start), last.minimum(start + masking.chunk_size - 1)
    return first, last


def visibility(masking: Masking, rows: Tensor, queries: int, keys: int) -> Tensor:
    """[rows, keys], true where visible."""
    first, last = key_range(masking, rows, queries, keys)
    key = torch.arange(keys, device=rows.device)
    return (key >= first[:, None]) & (key <= last[:, None])


Shape = tuple[int, int, int, int]
Coin = Callable[[tuple[int, ...], int], Tensor]
"""Booleans of a shape, false once in so many."""


def _random(shape: Shape, coin: Coin) -> Tensor:
    mask = coin(shape, 2)
    mask[0, 0, :1, -1:] = False  # even the smallest hides something
    return mask


def _empty_rows(shape: Shape, coin: Coin) -> Tensor:
    mask = coin(shape, 4) & coin((*shape[:3], 1), 4)
    mask[0, 0, :1] = False
    return mask


def _blocks(shape: Shape, coin: Coin) -> Tensor:
    """Hides whole tiles, the first among them."""
    blocks = coin((*shape[:2], shape[2] // 16 + 1, shape[3] // 64 + 1), 2)
    blocks[0, 0, 0, 0] = False
    return blocks.repeat_interleave(16, 2).repeat_interleave(64, 3)[:, :, : shape[2], : shape[3]]


def _prefix(shape: Shape, coin: Coin) -> Tensor:
    mask = coin(shape, 1)
    mask[..., : (shape[3] + 3) // 4] = True
    return mask


def _causal(shape: Shape, coin: Coin) -> Tensor:
    return (~coin(shape, 1)).tril(shape[3] - shape[2])


PATTERNS = {pattern.__name__[1:]: pattern for pattern in (_random, _empty_rows, _blocks, _prefix, _causal)}


def draw_mask(name: str, shape: Shape, generator: torch.Generator) -> Tensor:
    """[batch, heads, queries, keys], different for each head unless that is too large."""
    if name not in PATTERNS:
        raise CaseError(f"-x-mask {name} is not known; {suggest(name, PATTERNS)}")

    def coin(size: tuple[int, ...], odds: int) -> Tensor:
        return torch.randint(odds, size, generator=generator, device=generator.device, dtype=torch.uint8) > 0

    batch, heads, queries, keys = shape
    distinct = batch * heads * queries * keys <= _LARGEST_DISTINCT
    return PATTERNS[name](shape if distinct else (1, 1, queries, keys), coin).expand(shape)
