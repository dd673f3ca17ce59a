"""The reference gradients and their bounds, a few KV heads at a time, so that few are held in float64."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.oracle.backward.bound import Sum, limit, shares, stores
from fmha_harness.oracle.backward.reference import differentiate
from fmha_harness.oracle.backward.upstream import Upstream
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.inputs import Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import blocks


class Piece(NamedTuple):
    """A part of one gradient, as [batch, heads, position, dim]. That of a number for each head is [1, heads,
    1, 1]."""

    name: str
    group: int | None
    """None for a gradient that all groups add to."""
    sequences: slice
    heads: slice
    positions: Tensor
    value: Tensor
    bound: Tensor
    terms: Tensor


def expect_gradients(
    problem: Problem, inputs: Inputs, expected: list[Expected], upstream: list[Upstream]
) -> Iterator[Piece]:
    """Leaves out the groups that have no queries or no keys: all their gradients are zero."""
    size = sum(tensor.numel() for batch in inputs.batches for tensor in (batch.q, batch.k, batch.v))
    in_group = problem.heads // problem.kv_heads
    by_head = {
        name: torch.zeros(4, problem.heads, dtype=torch.float64, device=problem.oracle_device)
        for name in inputs.batches[0].arguments
        if name in PARAMETERS and PARAMETERS[name].gradient and PARAMETERS[name].axes == "h"
    }
    turns = any(feature.overrides("transform_qk") for feature in problem.features)

    def bounded(total: Sum, stored: int, *, turned: bool = False) -> Tensor:
        bound = limit(problem, total, size, stored=stored)
        if turned:  # turning it back rounds it once more, and mixes channels
            bound += 2 * problem.format.roundoff * (total.value.abs() + bound).amax(-1, keepdim=True)
        return bound

    for group, (batch, wanted, given) in enumerate(zip(inputs.batches, expected, upstream, strict=True)):
        if not batch.q.numel() or not batch.k.numel():
            continue
        keys = torch.arange(batch.k.shape[2], device=wanted.rows.device)
        dq_stores, key_stores = stores(problem, batch)
        every_block = blocks(problem, batch, wanted.rows, holds_keys=True)
        for (sequences, heads), same_heads in groupby(every_block, lambda block: block.index[:2]):
            sums: dict[str, Sum] = {}
            for block in same_heads:
                rows = wanted.rows[block.index[2]]
                sent = [
                    part[sequences, heads][:, :, rows].double().unflatten(1, (-1, in_group))
                    for part in given
                    if part is not None
                ]
                drift = wanted.drift[block.index].unflatten(1, (-1, in_group))
                exact = differentiate(problem, block, *sent)
                dq, dk, dv, of_arguments = shares(problem, inputs, batch, block, exact, drift, size)
                parts = (dq.value, bounded(dq, dq_stores, turned=turns), dq.terms)
                yield Piece("dQ", group, sequences, heads, rows, *(part.flatten(1, 2) for part in parts))
                if sums:
                    sums["dK"] += dk
                    sums["dV"] += dv
                else:
                    sums = {"dK": dk, "dV": dv}
                for name, share in of_arguments.items():
                    if name in by_head:
                        for whole, part in zip(by_head[name], vars(share).values(), strict=True):
                            whole[heads] += part.sum((0, 3, 4)).flatten()
                    else:
                        parts = (share.value, bounded(share, 1), share.terms)
                        label = str(PARAMETERS[name].gradient)
                        yield Piece(
                            label, group, sequences, heads, rows, *(part.flatten(1, 2) for part in parts)
                        )
            kv_heads = slice(heads.start // in_group, heads.stop // in_group)
            for name, total in sums.items():
                bound = bounded(total, key_stores, turned=turns and name == "dK")
                yield Piece(name, group, sequences, kv_heads, keys, total.value, bound, total.terms)
    for name, wholes in by_head.items():
        total, start = Sum(*wholes[:, None, :, None, None]), slice(0, None)
        label, position = str(PARAMETERS[name].gradient), wholes.new_zeros(1).long()
        yield Piece(label, None, start, start, position, total.value, bounded(total, 1), total.terms)
