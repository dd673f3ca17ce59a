"""Holds each element of a user's result against the reference and its worst-case bound."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.oracle.compare import Output, excess
from fmha_harness.oracle.diagnosis.formula import Formula, Given
from fmha_harness.oracle.draw import HEADROOM
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.reference import Block, blocks
from fmha_harness.oracle.tensors.bound import Bound, worst_case
from fmha_harness.oracle.tensors.call import ArgumentError
from fmha_harness.oracle.tensors.unpack import Unpacked

RIGHT = Formula("right", "")


class Comparison(NamedTuple):
    """Of one block's output or LSE, as [sequence, head, row, channel]."""

    what: str
    block: Block
    found: Tensor
    wanted: Tensor
    limit: Tensor
    ratio: Tensor
    margin: float
    keys_seen: Tensor


class Element(NamedTuple):
    what: str
    run: int
    """Which of the batches has it."""
    at: tuple[int, int, int, int]
    """Its sequence within that, head, row and channel."""
    found: float
    wanted: float
    limit: float
    keys_seen: int


@dataclass
class Verdict:
    margin: float = 0.0
    is_decisive: bool = False
    """Whether an output of zeros would have failed."""
    has_values: bool = False
    worst: Element | None = None
    """Only of a failure."""
    wrong: dict[str, int] = field(default_factory=dict)
    """How many elements of the output, and of the LSE."""
    not_finite: int = 0
    places: dict[str, set[int]] = field(default_factory=dict)
    """The sequences, heads, rows and channels that have a wrong element."""


def inputs_of(unpacked: Unpacked) -> Inputs:
    return Inputs(probe=all_probes()["noise"], seed=0, batches=unpacked.batches, q_roundoff=0.0, worst=True)


def blocks_under(
    formula: Formula, unpacked: Unpacked, run: int, rows: slice = slice(None)
) -> Iterator[tuple[Given, Block]]:
    batch = unpacked.batches[run]
    given = formula.alter(Given(unpacked.problem, inputs_of(unpacked), batch))
    chosen = torch.arange(batch.group.queries, device=batch.q.device)[rows]
    for block in blocks(given.problem, given.batch, chosen, holds_keys=True):
        yield given, block


def comparisons(
    formula: Formula, unpacked: Unpacked, run: int, rows: slice = slice(None), *, rounds_q: bool = True
) -> Iterator[Comparison]:
    """Without `rounds_q`, the term for that is added only once a block needs it."""
    out, lse = unpacked.outputs[run]
    output = Output(out[:, :, rows], None if lse is None else lse[:, :, rows])
    for given, plain in blocks_under(formula, unpacked, run, rows):
        block = formula.amend(plain)
        # A formula for a wrong LSE leaves the weights alone, and so their bound.
        bound = partial(worst_case, given.problem, plain if block.weights is plain.weights else block)
        compared = list(_compared(output, block, bound(rounds_q=rounds_q), unpacked.empty_rows))
        if not rounds_q and any(part.margin > 1 / HEADROOM for part in compared):
            rounds_q = True
            compared = list(_compared(output, block, bound(rounds_q=True), unpacked.empty_rows))
        yield from compared


def _compared(output: Output, block: Block, bound: Bound, empty_rows: str) -> Iterator[Comparison]:
    out, limit, lse, lse_limit, seen = (
        part.expand(*block.lse.shape[:-1], -1).flatten(1, 2)
        for part in (block.out, bound.out, block.lse, bound.lse, bound.keys_seen)
    )
    parts = [("out", output.out[block.index].double(), out, limit)]
    if output.lse is not None:
        sums = output.lse[block.index][..., None].double()
        # An empty row's LSE is -inf, or its extra logit: the contract can be read either way.
        parts.append(("lse", sums.where((seen > 0) | (sums != -math.inf), lse), lse, lse_limit))
    for what, found, wanted, most in parts:
        ratio = excess(found, wanted, most)
        if empty_rows == "undefined":
            ratio.masked_fill_(seen == 0, 0)
        yield Comparison(what, block, found, wanted, most, ratio, float(ratio.amax()), seen)


def passes(unpacked: Unpacked, formula: Formula = RIGHT, *, first: Element | None = None) -> bool:
    """The row of `first` is tried before the rest, since most guesses fail there."""
    parts = [(first.run, slice(first.at[2], first.at[2] + 1))] if first else []
    parts += [(run, slice(None)) for run in range(len(unpacked.batches))]
    return all(
        compared.margin <= 1 and bool((compared.block.lse < math.inf).all())
        for run, rows in parts
        for compared in comparisons(formula, unpacked, run, rows)
    )


def judge(unpacked: Unpacked) -> Verdict:
    verdict = Verdict()
    for run in range(len(unpacked.batches)):
        for compared in comparisons(RIGHT, unpacked, run, rounds_q=False):
            margin = compared.margin
            if not (compared.block.lse < math.inf).all():
                raise ArgumentError("a feature makes a score NaN or +inf, so the call has no right answer")
            if compared.what == "out" and not verdict.is_decisive:
                verdict.has_values |= bool(compared.wanted.any())
                verdict.is_decisive = bool((compared.wanted.abs() > compared.limit).any())
            if margin > 1:
                _record(verdict, compared, run, is_worst=margin > verdict.margin)
            verdict.margin = max(verdict.margin, margin)
    return verdict


def _record(verdict: Verdict, compared: Comparison, run: int, *, is_worst: bool) -> None:
    wrong, tile = compared.ratio > 1, compared.block.tile
    starts = (*(span.start for span in compared.block.index), 0)
    verdict.wrong[compared.what] = verdict.wrong.get(compared.what, 0) + int(wrong.sum())
    verdict.not_finite += int((wrong & ~compared.found.isfinite()).sum())
    for axis, word in enumerate(("sequence", "head", "row", "channel")[: 3 + (compared.what == "out")]):
        hit = (
            wrong.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0] + starts[axis] + tile.first * (not axis)
        )
        verdict.places.setdefault(word, set()).update(hit.tolist())
    if is_worst:
        at = tuple(map(int, torch.unravel_index(compared.ratio.argmax(), wrong.shape)))
        sequence, head, row, channel = (start + more for start, more in zip(starts, at, strict=True))
        found, wanted, limit = (float(part[at]) for part in (compared.found, compared.wanted, compared.limit))
        seen = int(compared.keys_seen[at[:3]])
        verdict.worst = Element(
            compared.what, run, (sequence, head, row, channel), found, wanted, limit, seen
        )
