"""A kernel's result, and how far it is from the right one."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor


class Output(NamedTuple):
    """For one group: [batch, heads, queries, dv] and [batch, heads, queries]."""

    out: Tensor
    lse: Tensor | None

    def part(self, sequence: int) -> Output:
        return self.at((slice(sequence, sequence + 1),))

    def of_rows(self, rows: Tensor | slice) -> Output:
        return self.at((slice(None), slice(None), rows))

    def with_empty_rows(self, empty: Tensor) -> Output:
        """With what the contract gives a row that sees no key, where `empty` is true."""
        lse = None if self.lse is None else self.lse.masked_fill(empty, -math.inf)
        return Output(self.out.masked_fill(empty[..., None], 0), lse)

    def at(self, index: tuple[Tensor | slice, ...]) -> Output:
        return Output(self.out[index], None if self.lse is None else self.lse[index])


def excess(found: Tensor, wanted: Tensor, limit: Tensor) -> Tensor:
    """Each error over its bound: 0 where the two are alike, also as NaN or infinity, and never NaN."""
    ratio = (found - wanted).abs_().div_(limit)
    if math.isfinite(ratio.sum()):  # as it mostly is, and the rest costs more than all of this
        return ratio
    ratio.nan_to_num_(nan=math.inf, posinf=math.inf)
    return ratio.masked_fill_((found == wanted) | (found.isnan() & wanted.isnan()), 0)


def comparable_lse(found: Tensor, wanted: Tensor, keys_seen: Tensor) -> Tensor:
    """[..., row, 1]. An empty row's LSE is -inf, or its extra logit: the contract can be read either way."""
    sums = found[..., None].to(wanted.dtype)
    return sums.where((keys_seen > 0) | (sums != -math.inf), wanted)


def lse_excess(found: Tensor, wanted: Tensor, limit: Tensor, keys_seen: Tensor) -> Tensor:
    return excess(comparable_lse(found, wanted, keys_seen), wanted, limit)
