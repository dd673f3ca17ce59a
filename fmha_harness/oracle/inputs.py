"""A probe's inputs for a whole case, drawn from the seed."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from fmha_harness.contract.limits import is_quantized
from fmha_harness.oracle.draw import Draw, exact_unit
from fmha_harness.oracle.masks import draw_mask
from fmha_harness.oracle.probes import Probe
from fmha_harness.oracle.problem import Problem, dtype_of
from fmha_harness.oracle.quantize import GAINS, quantize


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One group's tensors, as [batch, heads, length, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    """What the reference works from: the values after rounding."""
    fed: tuple[Tensor, Tensor, Tensor]
    """What the kernel is given. The same tensors, unless they are encoded or spoilt."""
    mask: Tensor | None = None
    k_shift: Tensor | None = None
    nan_rows: Tensor | None = None
    kept: Tensor | None = None
    """The kernel's dropout mask, as [batch, heads, checked row, key]."""
    scales: tuple[float | Tensor, ...] = ()
    """For decoding each of `fed`, where they are quantized."""
    originals: tuple[Tensor, ...] = ()
    """The values before quantizing."""


@dataclass(frozen=True, kw_only=True)
class Inputs:
    probe: Probe
    seed: int
    batches: list[Batch]
    slopes: Tensor | None
    sinks: Tensor | None
    q_roundoff: float
    """The relative error of rounding `scale * q`, for these values."""


def draw_inputs(problem: Problem, probe: Probe) -> Inputs:
    """Depends on the probe's name and not on its turn, so `-x-probe` alone gives the same bits."""
    shape = (problem.groups, problem.heads, problem.kv_heads, problem.d, problem.dv)
    seed = zlib.crc32(repr((problem.case.seed or 0, probe.name, shape)).encode())
    generator = torch.Generator(problem.oracle_device).manual_seed(seed)
    batches = []
    for group in problem.groups:
        mask = None
        if problem.masking.pattern:
            size = (group.sequences, problem.heads, group.queries, group.keys)
            mask = draw_mask(problem.masking.pattern, size, generator)
        batches.append(_batch(Draw(problem, group, generator, mask), probe))
    draw = Draw(problem, problem.groups[0], generator, None)
    exact = exact_unit(problem.scale, problem.arithmetic.query)[1]
    roundoff = exact if probe.exact_q else problem.arithmetic.query.roundoff
    if is_quantized(problem.case):
        batches = _quantized(problem, batches, seed)
        roundoff = 2 * problem.arithmetic.decoding  # of Q and of K, which no choice of values makes exact
    return Inputs(
        probe=probe,
        seed=seed,
        batches=batches,
        slopes=_slopes(draw) if problem.has_alibi else None,
        sinks=_sinks(draw) if problem.case.sinks else None,
        q_roundoff=roundoff,
    )


def _batch(draw: Draw, probe: Probe) -> Batch:
    values = probe.build(draw)
    q, k, v = (tensor.to(dtype_of(draw.problem.format)) for tensor in values[:3])
    fed_q, fed_k, fed_v = (
        tensor if where is None else tensor.masked_fill(where, math.nan)
        for tensor, where in zip((q, k, v), values.nan_at, strict=True)
    )
    return Batch(
        q=q,
        k=k,
        v=v,
        fed=(fed_q, fed_k, fed_v),
        mask=draw.mask,
        k_shift=values.k_shift,
        nan_rows=values.nan_at[0],
    )


def _quantized(problem: Problem, batches: list[Batch], seed: int) -> list[Batch]:
    originals = [[batch.fed[which] * gain for batch in batches] for which, gain in enumerate(GAINS)]
    encoded = quantize(problem, originals, seed)
    result = []
    for batch, q, k, v, *before in zip(batches, *encoded, *originals, strict=True):
        shifted = batch.k_shift is not None and k.decoded.numel()
        result.append(
            Batch(
                q=q.decoded,
                k=k.decoded,
                v=v.decoded,
                fed=(q.data, k.data, v.data),
                mask=batch.mask,
                k_shift=k.decoded[0, 0, 0] * (batch.k_shift != 0) if shifted else None,
                scales=(q.scale, k.scale, v.scale),
                originals=tuple(before),
            )
        )
    return result


def _slopes(draw: Draw) -> Tensor:
    """Near the usual series, but not on it: a kernel must read its slopes, not recompute them."""
    heads = draw.problem.heads
    return 2 ** (-8 * (draw.indices(heads) + draw.uniform((heads,), 0.25, 1)) / heads)


def _sinks(draw: Draw) -> Tensor:
    """From a small share of the denominator to most of it."""
    keys = max(group.keys for group in draw.problem.groups)
    return draw.uniform((draw.problem.heads,), -2, 2 + math.log(keys + 1))
