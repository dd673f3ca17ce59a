"""The gradients of one block of rows, in float64."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import Block, against_keys, over_values


@dataclass(frozen=True, kw_only=True)
class Derivatives:
    """Laid out as the block is. dK and dV are only these rows' share."""

    d_out: Tensor
    d_weights: Tensor
    """dP, of the weights before dropout."""
    delta: Tensor
    """D = rowsum(dO * O) - dLSE"""
    d_lse: Tensor
    d_scores: Tensor
    slope: Tensor | None
    """Of the scores against `scale * q.k`, unless that is 1."""
    d_raw: Tensor
    """dS, of `scale * q.k`."""
    dq: Tensor
    dk: Tensor
    dv: Tensor
    d_extra: Tensor
    """Of the extra logit, for each row."""
    score_slopes: dict[str, Tensor]
    """Of the scores against each argument that has a gradient, element by element."""
    extra_slopes: dict[str, Tensor]
    """Likewise of the extra logit."""


def differentiate(problem: Problem, block: Block, d_out: Tensor, d_lse: Tensor | None = None) -> Derivatives:
    d_weights = block.dropped(against_keys(d_out, block.v))
    d_lse = torch.zeros_like(block.lse) if d_lse is None else d_lse
    delta = (d_out * block.out).sum(-1, keepdim=True) - d_lse
    d_scores = (d_weights - delta).mul_(block.weights)
    score_slopes, extra_slopes = _slopes(block)
    slope = score_slopes.pop("", None)
    d_raw = d_scores if slope is None else d_scores * slope
    return Derivatives(
        d_out=d_out,
        d_weights=d_weights,
        delta=delta,
        d_lse=d_lse,
        d_scores=d_scores,
        slope=slope,
        d_raw=d_raw,
        dq=over_values(d_raw, block.k).mul_(problem.scale),
        dk=over_rows(d_raw, block.q * problem.scale),
        dv=over_rows(block.dropped(block.weights), d_out),
        d_extra=-block.extra_weight * delta,
        score_slopes=score_slopes,
        extra_slopes=extra_slopes,
    )


def _slopes(block: Block) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By autograd, through the features' own arithmetic. The name of `scale * q.k` is empty."""
    tile = replace(block.tile)
    of_scores = {"": block.raw.detach().requires_grad_()}
    of_extra: dict[str, Tensor] = {}
    for feature in tile.features:
        leaves, like = (of_scores, block.raw) if feature.overrides("score") else (of_extra, block.lse)
        for name in (parameter.name for parameter in feature.parameters if parameter.gradient):
            leaves[name] = tile.parts[name] = tile[name].expand(like.shape).detach().requires_grad_()

    def slopes(result: Tensor, leaves: dict[str, Tensor]) -> dict[str, Tensor]:
        if not result.requires_grad:
            return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
        found = torch.autograd.grad(result.sum(), list(leaves.values()), materialize_grads=True)
        return {name: slope.nan_to_num() for name, slope in zip(leaves, found, strict=True)}

    with torch.enable_grad():
        by_score = slopes(tile.scored(of_scores[""]), of_scores) if block.steps else {}
        return by_score, slopes(tile.extra_logit(), of_extra)


def over_rows(weights: Tensor, rows: Tensor) -> Tensor:
    """[..., row, key] times [..., row, dim], summed over a group's heads too: [batch, KV head, key, dim]."""
    return weights.flatten(2, 3).mT @ rows.flatten(2, 3)
