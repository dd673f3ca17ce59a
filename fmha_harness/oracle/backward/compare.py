"""Holds a kernel's gradients against the expected values. Each check raises `Fault`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from fmha_harness.oracle.backward.expected import Piece
from fmha_harness.oracle.compare import require_within
from fmha_harness.oracle.comparison import Comparison
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.problem import Problem

Gradients = Mapping[str, Sequence[Tensor]]
"""For each group, as [batch, heads, length, dim]; or for all of them together, as [1, heads, 1, 1]."""


def compare_piece(problem: Problem, found: Gradients, piece: Piece, evidence: Evidence) -> None:
    part = found[piece.name][piece.group or 0][piece.sequences, piece.heads]
    if len(piece.positions) < part.shape[2]:
        part = part[:, :, piece.positions]
    comparison = Comparison.of(piece.name, part.double(), piece.value, piece.bound)
    require_within(comparison, evidence, partial(_place, problem, piece))
    if piece.name in ("dQ", "dV"):  # a sum along a row, and one down a column
        size = piece.value.abs()
        has_values = bool(((size > 4 * problem.arithmetic.output.tiny) & (piece.terms > 1)).any())
        evidence.note_part(piece.name, has_values=has_values, decisive=bool((size > piece.bound).any()))


def require_zeros(problem: Problem, found: Gradients, expected: list[Expected], evidence: Evidence) -> None:
    """Where no piece reaches: sequences with an empty side, and the rows that were sent zeros."""
    for index, (group, wanted) in enumerate(zip(problem.groups, expected, strict=True)):
        zeros = {}
        if not group.queries or not group.keys:
            zeros = {name: found[name][index] for name in ("dQ", "dK", "dV")}
            why = f"it has {group.queries} queries and {group.keys} keys"
        elif len(wanted.rows) < group.queries:
            zeros = {"dQ": found["dQ"][index].index_fill(2, wanted.rows, 0)}
            why = "dO is 0 in that row"
        for name, gradient in zeros.items():
            evidence.tested += gradient.numel()
            if wrong := int(torch.count_nonzero(gradient)):
                evidence.failed += wrong
                where = torch.unravel_index(gradient.ne(0).flatten().byte().argmax(), gradient.shape)
                sequence, head, position, channel = map(int, where)
                raise Fault(
                    name.lower(),
                    f"{wrong} of {gradient.numel()} elements are wrong; {name} at sequence "
                    f"{problem.first_sequence(index) + sequence}, head {head}, position {position}, "
                    f"channel {channel} is {float(gradient[where]):.6g}, but should be 0: {why}",
                )


def _place(problem: Problem, piece: Piece, index: list[int]) -> str:
    sequence, head, at, channel = index
    if piece.group is None:
        return f"head {head}"
    _, queries, keys = problem.groups[piece.group]
    position, terms = int(piece.positions[at]), int(piece.terms[sequence, head, at].sum())
    sequence += problem.first_sequence(piece.group) + piece.sequences.start
    head += piece.heads.start
    where = f"KV head {head}, key {position} of {keys} ({terms} rows see it)"
    if piece.name not in ("dK", "dV"):
        where = f"head {head}, row {position} of {queries} (it sees {terms} of {keys} keys)"
    return (
        f"sequence {sequence}, {where}, {'channel' if piece.name in ('dQ', 'dK', 'dV') else 'key'} {channel}"
    )
