"""A probe's inputs for a whole case, drawn from the seed."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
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
from fmha_harness.oracle.quantize import gains, quantize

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
    """For decoding each of `fed`, where they are quantized. A tensor has the four axes of `fed`."""
    block_scales: tuple[Tensor | None, ...] = (None, None, None)
    new: tuple[Tensor, ...] = ()
    """`k_new` and `v_new`, where they are not the last rows of `fed`, since the kernel quantizes them."""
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

    def untransformed_k(self, problem: Problem, k: Tensor) -> Tensor:
        """What `transformed_qk` turns into this."""
        for feature in reversed(problem.features):
            if feature.key in self.arguments:
                k = feature.transform_qk(self.q, k, feature.undoing(self.arguments))[1]
        return k.float()

    def new_keys(self, problem: Problem) -> Tensor:
        """As the cache must hold them: `k_new` itself, or in float64 if a feature turns it."""
        rows, old = self.new_rows()[0], self.group.keys - self.group.queries
        if not any(feature.overrides("transform_qk") for feature in problem.features):
            return rows
        return self.transformed_qk(problem, rows, torch.nn.functional.pad(rows, (0, 0, old, 0)))[1][
            :, :, old:
        ]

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
        return Batch(
            q=q,
            k=k,
            v=v,
            fed=(fed[0], fed[1], fed[2]),
            arguments={**self.arguments, **own},
            scales=tuple(map(one, self.scales)),
            block_scales=tuple(map(one, self.block_scales)),
            new=tuple(map(one, self.new)),
        )

    def new_rows(self) -> tuple[Tensor, ...]:
        """`k_new` and `v_new`."""
        return self.new or tuple(fed[:, :, self.group.keys - self.group.queries :] for fed in self.fed[1:])

    def dummies(self, problem: Problem, count: int) -> Batch:
        """Sequences without keys, to follow this batch in a call. Packed ones have no rows either."""
        rows = 0 if problem.q_layout == "thd" else self.group.queries
        first = self.sequence(0)

        def repeated(tensor: Any, length: int | None = None) -> Any:
            return tensor[:, :, :length].expand(count, -1, -1, -1) if isinstance(tensor, Tensor) else tensor

        def spoilt(like: Tensor) -> Tensor:
            return not_a_number((count, like.shape[1], rows, like.shape[3]), like)

        def padding(name: str, value: Tensor) -> Tensor:
            cut = value[:, :, :rows] if PARAMETERS[name].follows_q else value
            return cut.new_full((count, *cut.shape[1:]), PARAMETERS[name].padding or 0)

        own = {name: padding(name, value) for name, value in first.arguments.items() if name in _BY_SEQUENCE}
        q, (k, v) = spoilt(self.fed[0]), (repeated(fed, 0) for fed in first.fed[1:])
        by_token = problem.kv_scales == "token"
        return Batch(
            q=q,
            k=k,
            v=v,
            fed=(q, k, v),
            arguments={**self.arguments, **own, "shared_pages": 0},
            scales=tuple(repeated(scale, 0 if by_token else None) for scale in first.scales),
            block_scales=tuple(repeated(scales, 0) for scales in first.block_scales),
            new=tuple(map(spoilt, self.new_rows())),
        )


@dataclass(frozen=True, kw_only=True)
class Inputs:
    probe: Probe
    seed: int
    batches: list[Batch]
    correlated: bool = False
    """Whether V follows the position or the scores, so that the gradients' errors may add up."""


def not_a_number(shape: Sequence[int], like: Tensor) -> Tensor:
    """Its bits differ from those of the poison, so a write of it shows."""
    return like.new_full(tuple(shape), math.nan if like.is_floating_point() else 0x55)


def draw_inputs(problem: Problem, probe: Probe, scales: Sequence[float | Tensor] = ()) -> Inputs:
    """Depends on the probe's name and not on its turn, so `-x-probe` alone gives the same bits.

    Those of `scales` that are numbers are used again.
    """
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
        batches = _quantized(problem, batches, seed, scales)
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


def _quantized(
    problem: Problem, batches: list[Batch], seed: int, held: Sequence[float | Tensor]
) -> list[Batch]:
    originals = [[b.fed[which] * gain for b in batches] for which, gain in enumerate(gains(problem))]
    stored, is_appended = list(originals), "quantizes" in problem.arguments
    if is_appended:  # the cache holds new keys as they are after their rotation
        stored[1] = [b.transformed_qk(problem, b.q, k)[1] for b, k in zip(batches, originals[1], strict=True)]
    result = []
    for at, (batch, q, k, v) in enumerate(zip(batches, *quantize(problem, stored, seed, held), strict=True)):
        quantized = Batch(
            q=q.decoded,
            k=k.decoded,
            v=v.decoded,
            fed=(q.data, k.data, v.data),
            arguments=batch.arguments,
            first=batch.first,
            scales=(q.scale, k.scale, v.scale),
            block_scales=(None, k.block_scales, v.block_scales),
            originals=tuple(tensors[at] for tensors in originals),
        )
        result.append(_with_new_rows(problem, quantized) if is_appended else quantized)
    return result


def with_any_new_rows(problem: Problem, batch: Batch) -> Batch:
    """The values as they were drawn. Where the scale is given, one in 13 is beyond the cache's range."""
    format, new = problem.cache_format, []
    assert format
    for drawn, scale in zip(batch.originals[1:], batch.scales[1:], strict=True):
        rows = drawn[:, :, batch.group.keys - batch.group.queries :].float()
        if format.largest and problem.kv_scales != "token":
            turn = torch.arange(rows.numel(), device=rows.device).view(rows.shape)
            beyond = (rows.sign() * (1.25 + turn % 3) * format.largest * scale).float()
            rows = beyond.where(turn % 13 == 0, rows)
        new.append(problem.format.encode(rows))
    if problem.claims.declares("shared_kv"):
        new[1] = new[0][..., : problem.dv]
    return replace(batch, new=tuple(new))


def _with_new_rows(problem: Problem, batch: Batch) -> Batch:
    """Values that the cache holds exactly. The answer is then the same however the kernel breaks a tie, and
    whether it attends to the new keys as it got them or as it stored them."""
    format, dtype, old = problem.cache_format, problem.format.dtype, batch.group.keys - batch.group.queries
    assert format

    def storable(values: Tensor, scale: float | Tensor) -> Tensor:
        rows = values[:, :, old:]
        for _ in range(2):  # a block's largest value must not be one at which its scale changes
            rows = (rows * (1 - 4 * problem.format.roundoff)).to(dtype)
            rows = format.round(rows, format.token_scales(rows) if problem.kv_scales == "token" else scale)
        return torch.cat([values[:, :, :old], rows], 2)

    k = batch.untransformed_k(problem, storable(batch.k, batch.scales[1]))
    v = k[..., : problem.dv] if problem.claims.declares("shared_kv") else storable(batch.v, batch.scales[2])
    new = tuple(whole[:, :, old:].to(dtype) for whole in (k, v))
    k[:, :, old:], v[:, :, old:] = new
    return replace(batch, k=k, v=v, new=new)
