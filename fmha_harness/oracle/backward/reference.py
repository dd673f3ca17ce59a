"""The gradients of one block of rows, in float64."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, against_keys, over_values


@dataclass(frozen=True, kw_only=True)
class Derivatives:
    """Laid out as the block is. dK, dV and the sinks' gradient are only these rows' share."""

    d_out: Tensor
    d_weights: Tensor
    """dP, of the weights before dropout."""
    delta: Tensor
    """D = rowsum(dO * O)"""
    cap_slope: Tensor | None
    """The softcap's derivative."""
    d_raw: Tensor
    """dS, of `scale * q.k`."""
    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_sinks: Tensor
    """For each row."""


def differentiate(problem: Problem, block: Block, d_out: Tensor) -> Derivatives:
    d_weights = block.dropped(against_keys(d_out, block.v))
    delta = (d_out * block.out).sum(-1, keepdim=True)
    d_raw = (d_weights - delta).mul_(block.weights)
    cap_slope = None
    if problem.softcap:
        cap_slope = 1 - torch.tanh(block.raw / problem.softcap).square_()
        d_raw *= cap_slope
    return Derivatives(
        d_out=d_out,
        d_weights=d_weights,
        delta=delta,
        cap_slope=cap_slope,
        d_raw=d_raw,
        dq=over_values(d_raw, block.k).mul_(problem.scale),
        dk=over_rows(d_raw, block.q * problem.scale),
        dv=over_rows(block.dropped(block.weights), d_out),
        d_sinks=-block.sink_weight * delta,
    )


def over_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """[..., row, key] times [..., row, dim], summed over a group's heads too: [batch, KV head, key, dim]."""
    return weights.flatten(2, 3).mT @ rows.flatten(2, 3)
