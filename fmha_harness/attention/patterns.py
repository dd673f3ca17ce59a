"""Which keys each row sees, for a mask or a bias that is given as data."""

from __future__ import annotations

import math

from fmha_harness.attention.parts import Tensor
from fmha_harness.attention.views import DrawView

Shape = tuple[int, int, int, int]
"""[batch, heads, queries, keys]. A pattern may have a size of 1 along the first three."""
_HOLES = 3
_DOCUMENTS = 4


def _random(size: Shape, draw: DrawView) -> Tensor:
    mask = draw.coin(size, 2)
    mask[0, 0, :1, -1:] = False  # even the smallest hides something
    return mask


def _empty_rows(size: Shape, draw: DrawView) -> Tensor:
    mask = draw.coin(size, 4) & draw.coin((*size[:3], 1), 4)
    mask[0, 0, :1] = False
    return mask


def _blocks(size: Shape, draw: DrawView) -> Tensor:
    """Hides whole tiles, the first among them."""
    blocks = draw.coin((*size[:2], size[2] // 16 + 1, size[3] // 64 + 1), 2)
    blocks[0, 0, 0, 0] = False
    return blocks.repeat_interleave(16, 2).repeat_interleave(64, 3)[:, :, : size[2], : size[3]]


def _prefix(size: Shape, draw: DrawView) -> Tensor:
    mask = draw.coin(size, 1)
    mask[..., : (size[3] + 3) // 4] = True
    return mask


def _causal(size: Shape, draw: DrawView) -> Tensor:
    return (~draw.coin(size, 1)).tril(size[3] - size[2])


# In the next four, as in a model, each row sees at least its own key. Their runs have every order of size,
# so that whole tiles of any size are hidden or plain.


def _band(size: Shape, draw: DrawView) -> Tensor:
    left, right = (_run_length((*size[:2], 1, 1), size[3], draw) for _ in range(2))
    ahead = draw.indices(size[3]) - _own_key(size, draw)
    return (ahead > -left) & (ahead < right)


def _left_padding(size: Shape, draw: DrawView) -> Tensor:
    """The rows of the padding see their own keys, as libraries arrange for them."""
    used = _run_length((size[0], 1, 1, 1), size[3], draw)
    padding = (size[3] - used).where(draw.coin(used.shape, 3), used - 1)
    key = draw.indices(size[3])
    return (key >= padding) | (key == _own_key(size, draw))


def _documents(size: Shape, draw: DrawView) -> Tensor:
    starts = draw.integers((size[0], 1, 1, 1, _DOCUMENTS - 1), size[3])
    of_key, of_row = (
        (at[..., None] >= starts).sum(-1) for at in (draw.indices(size[3]), _own_key(size, draw))
    )
    return of_key == of_row


def _holes(size: Shape, draw: DrawView) -> Tensor:
    key, own = draw.indices(size[3]), _own_key(size, draw)
    visible = key >= 0
    for _ in range(_HOLES):
        in_keys, in_rows = (
            (at - draw.integers((*size[:2], 1, 1), len(at))).abs()
            < _run_length((*size[:2], 1, 1), most, draw)
            for at, most in ((key, size[3] // 2), (draw.indices(size[2])[:, None], 2 * size[2]))
        )
        visible = visible & ~(in_keys & in_rows)
    return visible | (key == own)


def _own_key(size: Shape, draw: DrawView) -> Tensor:
    return (draw.indices(size[2])[:, None] + size[3] - size[2]).clamp(min=0)


def _run_length(shape: tuple[int, ...], most: int, draw: DrawView) -> Tensor:
    """From 1 to `most`, with as many in each octave."""
    return draw.uniform(shape, 0, math.log(max(most, 2))).exp().long()


PATTERNS = {
    pattern.__name__[1:]: pattern
    for pattern in (_random, _empty_rows, _blocks, _prefix, _causal, _band, _left_padding, _documents, _holes)
}
