"""`causal` and `window` as one band of visible keys, which is how most libraries take them."""

import torch
from torch import Tensor

Window = tuple[int | None, int | None]


def band(causal: bool, window: Window | None) -> Window:
    """How far a query sees to its left and to its right. None is an open side."""
    left, right = window or (None, None)
    return left, 0 if causal else right


def band_mask(queries: int, keys: int, sides: Window, device: torch.device) -> Tensor:
    """[queries, keys], for a library that would align the band at the top left."""
    left, right = sides
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if left is not None:
        visible = visible.triu(keys - queries - left)
    return visible if right is None else visible.tril(keys - queries + right)
