"""Holds each element of a user's result against the reference, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fmha_harness.diagnosis.formula import Formula, Given
from fmha_harness.oracle.compare import ZerosTest
from fmha_harness.oracle.comparison import Comparison, Output, comparisons
from fmha_harness.oracle.expected import Expected, expect_block
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.reference import Block, blocks
from fmha_harness.tensors.call import ArgumentError
from fmha_harness.tensors.unpack import Unpacked

RIGHT = Formula("right", "")
_ARGUMENTS = {"output": "out", "LSE": "lse"}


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
class TensorVerdict:
    margin: float = 0.0
    zeros: ZerosTest = field(default_factory=ZerosTest)
    rows_compared: int = 0
    worst: Element | None = None
    """Only of a failure."""
    wrong: dict[str, int] = field(default_factory=dict)
    """How many elements of the output, and of the LSE."""
    not_finite: int = 0
    places: dict[str, set[int]] = field(default_factory=dict)
    """The sequences, heads, rows and channels that have a wrong element."""

    @property
    def unverified(self) -> str | None:
        """Why it is no evidence that no element is wrong, if it is none."""
        if not self.rows_compared:
            return 'no row sees a key, and under empty_rows="undefined" such rows are not compared'
        if self.zeros.is_decisive:
            return None
        return (
            f"in {self.zeros.unverified} of {self.zeros.with_values} rows, a correct kernel's rounding may "
            "be as large as the result, so even zeros would pass"
        )


def inputs_of(unpacked: Unpacked) -> Inputs:
    return Inputs(probe=all_probes()["noise"], seed=0, batches=unpacked.batches)


def _blocks_under(
    formula: Formula, unpacked: Unpacked, run: int, rows: slice = slice(None)
) -> Iterator[tuple[Given, Block]]:
    batch = unpacked.batches[run]
    given = formula.alter(Given(unpacked.problem, inputs_of(unpacked), batch))
    chosen = torch.arange(batch.group.queries, device=batch.q.device)[rows]
    for block in blocks(given.problem, given.batch, chosen, holds_keys=True):
        yield given, block


def _results(
    formula: Formula, unpacked: Unpacked, run: int, rows: slice = slice(None)
) -> Iterator[tuple[Block, Output, Expected]]:
    output = unpacked.outputs[run].of_rows(rows)
    for given, plain in _blocks_under(formula, unpacked, run, rows):
        block = formula.amend(plain)
        found = output.at(block.index)
        if unpacked.empty_rows == "undefined":
            found = found.with_empty_rows(
                (block.keys_seen == 0).expand(block.lse.shape).flatten(1, 2)[..., 0]
            )
        yield block, found, expect_block(given.problem, block, [found])


def passes(unpacked: Unpacked, formula: Formula = RIGHT, *, first: Element | None = None) -> bool:
    """The row of `first` is tried before the rest, since most guesses fail there."""
    parts = [(first.run, slice(first.at[2], first.at[2] + 1))] if first else []
    parts += [(run, slice(None)) for run in range(len(unpacked.batches))]
    return all(
        compared.margin <= 1 and bool((block.lse < math.inf).all())
        for run, rows in parts
        for block, found, wanted in _results(formula, unpacked, run, rows)
        for compared in comparisons(found, wanted)
    )


def compare_all(unpacked: Unpacked) -> TensorVerdict:
    verdict = TensorVerdict()
    for run in range(len(unpacked.batches)):
        for block, found, wanted in _results(RIGHT, unpacked, run):
            if not (block.lse < math.inf).all():
                raise ArgumentError("a feature makes a score NaN or +inf, so the call has no right answer")
            verdict.zeros = verdict.zeros.plus(unpacked.problem, wanted)
            is_compared = (wanted.keys_seen > 0) | (unpacked.empty_rows != "undefined")
            verdict.rows_compared += int(is_compared.sum())
            for compared in comparisons(found, wanted):
                if compared.margin > 1:
                    _record(verdict, compared, run, block, wanted)
                verdict.margin = max(verdict.margin, compared.margin)
    return verdict


def _record(verdict: TensorVerdict, compared: Comparison, run: int, block: Block, expected: Expected) -> None:
    what, wrong = _ARGUMENTS[compared.what], compared.ratio > 1
    starts = (*(span.start for span in block.index), 0)
    verdict.wrong[what] = verdict.wrong.get(what, 0) + int(wrong.sum())
    verdict.not_finite += int((wrong & ~compared.found.isfinite()).sum())
    for axis, word in enumerate(("sequence", "head", "row", "channel")[: 4 if what == "out" else 3]):
        first = starts[axis] + (0 if axis else block.tile.first)
        hit = wrong.movedim(axis, 0).flatten(1).any(1).nonzero()[:, 0] + first
        verdict.places.setdefault(word, set()).update(hit.tolist())
    if compared.margin > verdict.margin:
        at = tuple(map(int, torch.unravel_index(compared.ratio.argmax(), wrong.shape)))
        sequence, head, row, channel = (start + more for start, more in zip(starts, at, strict=True))
        found, wanted, limit = (float(part[at]) for part in (compared.found, compared.wanted, compared.limit))
        seen = int(expected.keys_seen[at[:3]])
        verdict.worst = Element(what, run, (sequence, head, row, channel), found, wanted, limit, seen)
