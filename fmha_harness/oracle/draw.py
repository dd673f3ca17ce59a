"""The material from which a probe builds Q, K and V for one group of sequences."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.parts import Arguments
from fmha_harness.attention.tile import Tile
from fmha_harness.cases.geometry import Group
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.rounding import most_exact_significand


@dataclass(frozen=True)
class Draw:
    problem: Problem
    group: Group
    generator: torch.Generator
    probe: Any = None
    arguments: Arguments = field(default_factory=dict)
    """Those of the features, as far as they are drawn."""
    first: int = 0
    """The index, in its call, of the group's first sequence."""

    def tile(self, rows: Tensor) -> Tile:
        return self.problem.tile(self.arguments, self.group, rows, self.first)

    def narrowed(self, d: int) -> Draw:
        return replace(self, problem=replace(self.problem, d=d))

    @property
    def q_shape(self) -> tuple[int, int, int, int]:
        return self.group.sequences, self.problem.heads, self.group.queries, self.problem.d

    @property
    def k_shape(self) -> tuple[int, int, int, int]:
        return self.group.sequences, self.problem.kv_heads, self.group.keys, self.problem.d

    @property
    def v_shape(self) -> tuple[int, int, int, int]:
        return (*self.k_shape[:3], self.problem.dv)

    @property
    def unit(self) -> float:
        """A value for Q that makes `scale * unit` about 1 and that a kernel can scale almost exactly.

        With Q in powers of two times this, the allowance for rounding `scale * q` nearly vanishes.
        """
        return exact_unit(self.problem)

    @property
    def loudest_value(self) -> float:
        """As large a V as every correct kernel can sum."""
        loudest = 0.25 if self.problem.arithmetic.narrow else min(self.problem.format.largest / 4, 2.0**20)
        return loudest * self.problem.keep_rate

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=self.generator.device)

    def indices(self, count: int) -> Tensor:
        return torch.arange(count, device=self.generator.device)

    def normal(self, shape: tuple[int, ...], deviation: float = 1.0) -> Tensor:
        """Already in the input format, to keep long sequences small."""
        values = self._between_ones(shape).erfinv_().mul_(math.sqrt(2) * deviation)
        return values.to(self.problem.format.dtype)

    def uniform(self, shape: tuple[int, ...], low: float, high: float) -> Tensor:
        return self.zeros(shape).uniform_(low, high, generator=self.generator)

    def integers(self, shape: tuple[int, ...], count: int) -> Tensor:
        """From 0 to count - 1."""
        return torch.randint(max(count, 1), shape, generator=self.generator, device=self.generator.device)

    def rounded(self, values: Tensor) -> Tensor:
        """Exact in the input format, for an fp32 argument that libraries take in that format."""
        return values.to(self.problem.format.dtype).float()

    def coin(self, shape: tuple[int, ...], odds: int) -> Tensor:
        """Booleans, false once in so many."""
        return self._shorts(shape) > (1 << 16) // odds - (1 << 15) - 1

    def signs(self, shape: tuple[int, ...]) -> Tensor:
        return self._between_ones(shape).sign_()

    def whole_numbers(self, shape: tuple[int, ...], most: int) -> Tensor:
        """From -most to most."""
        return self._between_ones(shape).mul_(most + 0.5).round_()

    def noise_q(self) -> Tensor:
        """Standard normal, unless the scale would push scores beyond a deviation of 16.

        Wide scores give all the weight to a few keys, so every other row keeps to a deviation of 1.
        """
        deviation = abs(self.problem.scale) * math.sqrt(self.problem.d)
        q = self.normal(self.q_shape, min(1.0, 16 / deviation) if deviation else 1.0)
        if deviation > 1.25:
            q *= self.by_row([1.0, 1 / min(deviation, 16)])[..., None].to(q.dtype)
        return q

    def exact_q(self) -> Tensor:
        """Random signs, sized so that keys of deviation 1 give scores of deviation about 1."""
        return self.signs(self.q_shape).mul_(self.unit * 2.0 ** -math.floor(math.log2(self.problem.d) / 2))

    def by_row(self, choices: list[float]) -> Tensor:
        """[batch, heads, queries]: the choices in turn, from a random start."""
        batch, heads, queries, _ = self.q_shape
        turn = self.indices(batch * heads).view(batch, heads, 1) + self.indices(queries)
        table = torch.tensor(choices, dtype=torch.float32, device=turn.device)
        return table[(turn + self.integers((1,), len(choices))) % len(choices)]

    def coded_values(self, code: Tensor, size: float) -> Tensor:
        """V in which key j is zero but for channel `code[j]`, rotated and sized differently for each head."""
        heads = (*self.v_shape[:2], 1, 1)
        channel = (code[:, None] + self.integers(heads, self.problem.dv)) % self.problem.dv
        amplitude = self.uniform(heads, size / 2, size).expand(channel.shape)
        return self.zeros(self.v_shape).scatter_(3, channel, amplitude)

    def _shorts(self, shape: tuple[int, ...]) -> Tensor:
        """Four from each step of the generator, which on a CPU costs more than all that is done with them."""
        count = math.prod(shape)
        words = torch.empty(count // 4 + 1, dtype=torch.int64, device=self.generator.device)
        return words.random_(-1 << 63, None, generator=self.generator).view(torch.int16)[:count].view(shape)

    def _between_ones(self, shape: tuple[int, ...]) -> Tensor:
        """Uniform and symmetric, and never -1, 0 or 1."""
        return self._shorts(shape).float().add_(0.5).mul_(2.0**-15)


def spreads_weights(problem: Problem) -> bool:
    """Whether `Draw.exact_q` on normal keys gives weights so unlike that they round independently."""
    unit_score = problem.scale * exact_unit(problem)
    return unit_score >= 0.25 and not any(f.clusters_weights(problem.arguments) for f in problem.features)


def exact_unit(problem: Problem) -> float:
    """A q for which `scale * q` is about 1, and which a kernel's roundings change the least."""
    if not (scale := problem.scale):
        return 1.0
    significand = most_exact_significand(problem.arithmetic.roundings_of_q(scale))
    exponent = min(max(-math.frexp(scale * significand)[1], -8), 6)
    return math.copysign(significand * 2.0**exponent, scale)
