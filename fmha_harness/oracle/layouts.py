"""From the oracle's [batch, heads, length, dim] to the layouts that kernels take, and back."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fmha_harness.attention.views import Cache
from fmha_harness.oracle.memory import bits


def pack(tensors: Sequence[Tensor], layout: str) -> Tensor:
    """From [batch, heads, length, dim] to the layout."""
    if layout != "bhsd":
        tensors = [tensor.transpose(1, 2) for tensor in tensors]
    if layout == "thd":
        tensors = [tensor.flatten(0, 1) for tensor in tensors]
    return tensors[0] if len(tensors) == 1 else torch.cat([bits(t) for t in tensors]).view(tensors[0].dtype)


def unpack(packed: Tensor, like: Sequence[Tensor], layout: str) -> list[Tensor]:
    """The inverse of `pack`, for tensors with the batches and lengths of `like`."""
    if layout == "thd":
        parts = packed.split([len(tensor) * tensor.shape[2] for tensor in like])
        parts = tuple(part.unflatten(0, (len(t), t.shape[2])) for part, t in zip(parts, like, strict=True))
    else:
        parts = packed.split_with_sizes([len(tensor) for tensor in like])
    return [part if layout == "bhsd" else part.transpose(1, 2) for part in parts]


def padded(tensors: Sequence[Tensor], padding: float, last: int = 0) -> Tensor:
    """Joined along their first axis, and filled up to the largest of each other one; the last to at least
    `last`."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    shape[-1] = max(shape[-1], last)
    if len(tensors) == 1 and list(tensors[0].shape[1:]) == shape:
        return tensors[0]
    whole = tensors[0].new_full((sum(map(len, tensors)), *shape), padding)
    for part, tensor in zip(whole.split(list(map(len, tensors))), tensors, strict=True):
        part[tuple(map(slice, tensor.shape))] = tensor
    return whole


def stored(tokens: Tensor, cache: Cache, *, elsewhere: Tensor | int) -> Tensor:
    """[token, heads, n] in their slots of [pages, size, heads, n]. The other slots get `elsewhere`."""
    pool: Tensor = tokens.new_empty((cache.pages * cache.size, *tokens.shape[1:]))
    pool[...] = elsewhere
    pool[cache.slots.to(pool.device)] = tokens
    return torch.unflatten(pool, 0, (cache.pages, cache.size))
