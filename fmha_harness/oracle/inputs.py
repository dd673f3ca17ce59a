"""A probe's inputs for a whole case, drawn from the seed."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.formats import is_quantized
from fmha_harness.attention.lengths import Group
from fmha_harness.attention.parts import Arguments
from fmha_harness.attention.tile import Tile
from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.quantize import GAINS, quantize

_BY_SEQUENCE = {name for name, parameter in PARAMETERS.items() if "b" in parameter.axes}
_SHARED = {name for name, parameter in PARAMETERS.items() if parameter.axes} - _BY_SEQUENCE


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One group's tensors, as [batch, heads, length, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    """What the reference works from: the values after rounding."""
    fed: tuple[Tensor, Tensor, Tensor]
    """What the kernel is given. The same tensors, unless they are encoded or spoilt."""
    arguments: Arguments
    """Those of the features, drawn or not."""
    first: int = 0
    """The index, in its call, of its first sequence."""
    nan_rows: Tensor | None = None
    kept: Tensor | None = None
    """The kernel's dropout mask, as [batch, heads, row, key]."""
    kept_rows: Tensor | None = None
    """The rows of that mask, which are all unless it is too large."""
    scales: tuple[float | Tensor, ...] = ()
    """For decoding each of `fed`, where they are quantized."""
    originals: tuple[Tensor, ...] = ()
    """The values before quantizing."""

    @property
    def group(self) -> Group:
        return Group(len(self.q), self.q.shape[2], self.k.shape[2])

    def tile(self, problem: Problem, rows: Tensor) -> Tile:
        return problem.tile(self.arguments, self.group, rows, self.first)

    def transformed_qk(self, problem: Problem, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Tensors of the shapes of Q and K, as the features turn those before they are multiplied."""
        for feature in problem.features:
            if feature.key in self.arguments:
                q, k = feature.transform_qk(q, k, self.arguments)
        return q, k

    def levelled(self, *, masks: bool) -> Batch:
        """With tensors under which equal scores stay equal. Without `masks`, those that hide keys are
        kept."""
        changes = {
            name: value.new_full((), neutral).expand(value.shape).contiguous()
            for name, value in self.arguments.items()
            if name in PARAMETERS
            and (neutral := PARAMETERS[name].neutral) is not None
            and (masks or value.is_floating_point())
        }
        return replace(self, arguments={**self.arguments, **changes})

    def sequence(self, index: int) -> Batch:
        """One of its sequences, alone."""

        def one(value: Any) -> Any:
            return value[index : index + 1] if isinstance(value, Tensor) else value

        own = {name: one(self.arguments[name]) for name in self.arguments if name in _BY_SEQUENCE}
        q, k, v, *fed = map(one, (self.q, self.k, self.v, *self.fed))
        arguments, scales = {**self.arguments, **own}, tuple(map(one, self.scales))
        return Batch(q=q, k=k, v=v, fed=(fed[0], fed[1], fed[2]), arguments=arguments, scales=scales)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    probe: Probe
    seed: int
    batches: list[Batch]
    correlated: bool = False
    """Whether V follows the position or the scores, so that the gradients' errors may add up."""


def draw_inputs(problem: Problem, probe: Probe) -> Inputs:
    """Depends on the probe's name and not on its turn, so `-x-probe` alone gives the same bits."""
    shape = (problem.groups, problem.heads, problem.kv_heads, problem.d, problem.dv)
    seed = zlib.crc32(repr((problem.case.seed or 0, probe.name, shape)).encode())
    generator = torch.Generator(problem.oracle_device).manual_seed(seed)
    draws = _with_arguments(problem, probe, torch.Generator(problem.oracle_device).manual_seed(seed + 2))
    draws = [replace(draw, generator=generator) for draw in draws]
    build: Callable[[Any], Values] = probe.build
    for feature in reversed(problem.features):
        if feature.overrides("draw_values"):
            build = partial(feature.draw_values, build=build)
    values = [_rounded(problem, build(draw)) for draw in draws]
    for feature in problem.features:
        feature.share_across_sequences(draws, values)
    batches = list(map(_batch, draws, values))
    if is_quantized(problem.case):
        batches = _quantized(problem, batches, seed)
    return Inputs(probe=probe, seed=seed, batches=batches, correlated=probe.coded or values[0].correlated)


def _with_arguments(problem: Problem, probe: Probe, generator: torch.Generator) -> list[Draw]:
    draws: list[Draw] = []
    drawing = [feature for feature in problem.features if feature.overrides("draw")]
    first, one_call = 0, problem.is_one_call
    for group in problem.groups:
        arguments = dict(problem.arguments)
        draws.append(Draw(problem, group, generator, probe, arguments, first))
        for feature in drawing:
            shared = {p.name: draws[0].arguments.get(p.name) for p in feature.parameters if p.name in _SHARED}
            arguments.update(shared if shared and len(draws) > 1 else feature.draw(draws[-1]))
        first += group.sequences * one_call
    return draws


def _rounded(problem: Problem, values: Values) -> Values:
    q, k, v = (tensor.to(problem.format.dtype).contiguous() for tensor in values[:3])
    return values._replace(q=q, k=k, v=v)


def _batch(draw: Draw, values: Values) -> Batch:
    q, k, v = values[:3]
    fed_q, fed_k, fed_v = (
        tensor if where is None else tensor.masked_fill(where, math.nan)
        for tensor, where in zip((q, k, v), values.nan_at, strict=True)
    )
    return Batch(
        q=q,
        k=k,
        v=v,
        fed=(fed_q, fed_k, fed_v),
        arguments=draw.arguments,
        first=draw.first,
        nan_rows=values.nan_at[0],
    )


def _quantized(problem: Problem, batches: list[Batch], seed: int) -> list[Batch]:
    originals = [[batch.fed[which] * gain for batch in batches] for which, gain in enumerate(GAINS)]
    encoded = quantize(problem, originals, seed)
    result = []
    for batch, q, k, v, *before in zip(batches, *encoded, *originals, strict=True):
        result.append(
            Batch(
                q=q.decoded,
                k=k.decoded,
                v=v.decoded,
                fed=(q.data, k.data, v.data),
                arguments=batch.arguments,
                first=batch.first,
                scales=(q.scale, k.scale, v.scale),
                originals=tuple(before),
            )
        )
    return result
