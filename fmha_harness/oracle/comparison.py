"""The one comparison of a kernel's result with the reference.

An exported reproducer gets a copy of this file, so it imports only torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Allowed:
    """The right result of some rows, and how far from it a correct kernel may be. Each is [..., dv or 1]."""

    out: Tensor
    bound: Tensor
    worst_bound: Tensor
    """The bound if no error cancels another."""
    denominator: Tensor
    """The relative error of the softmax's sum, which a whole row shares."""
    lse: Tensor
    lse_bound: Tensor
    keys_seen: Tensor


class Comparison(NamedTuple):
    """Of the output, the LSE or a gradient, as [sequence, head, row, channel]."""

    what: str
    found: Tensor
    wanted: Tensor
    limit: Tensor
    ratio: Tensor
    """Each error over its limit."""
    margin: float
    note: str = ""

    @classmethod
    def of(cls, what: str, found: Tensor, wanted: Tensor, limit: Tensor, note: str = "") -> Comparison:
        ratio = excess(found, wanted, limit)
        return cls(what, found, wanted, limit, ratio, float(ratio.max()), note)


def comparisons(found: Output, wanted: Allowed) -> Iterator[Comparison]:
    """The one test of a forward result, in the rows that `wanted` has. It passes if no margin is above 1."""
    out = found.out.double()
    yield (plain := Comparison.of("output", out, wanted.out, wanted.bound))
    if plain.margin <= 1 and (fitted := _with_one_denominator(out, wanted)):
        yield fitted
    if found.lse is not None:
        sums = comparable_lse(found.lse, wanted.lse, wanted.keys_seen)
        yield Comparison.of("LSE", sums, wanted.lse, wanted.lse_bound)


def _with_one_denominator(found: Tensor, wanted: Allowed) -> Comparison | None:
    """Half of the worst case is for the denominator. One value of it must fit the whole row."""
    shared, size = wanted.denominator.where(wanted.denominator < 0.25, 0), wanted.out.abs()
    error, own = found - wanted.out, (wanted.worst_bound - shared * size) * (1 + 2 * shared)
    if not (error.abs() > own).any():
        return None
    gain, slack = error / wanted.out, own / size
    least = (gain - slack).nan_to_num(-math.inf, -math.inf).amax(-1, keepdim=True)
    most = (gain + slack).nan_to_num(math.inf, None, math.inf).amin(-1, keepdim=True)
    reach = shared / (1 - shared)
    middle = ((least.maximum(-reach) + most.minimum(reach)) / 2).clamp(-reach, reach)
    fitted = Comparison.of(
        "output", found, wanted.out * (1 + middle), own, "no one denominator fits a whole row"
    )
    return fitted if fitted.margin > 1 else None  # a fitted value that passes has no margin to speak of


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
