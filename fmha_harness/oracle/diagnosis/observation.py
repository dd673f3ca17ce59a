"""What a kernel made of one probe's inputs, beside what it should have made."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fmha_harness.oracle.compare import Output, excess
from fmha_harness.oracle.expected import Expected, expect
from fmha_harness.oracle.finding import Fault
from fmha_harness.oracle.inputs import Inputs, draw_inputs
from fmha_harness.oracle.probes import Probe
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import KernelRaised, Subject
from fmha_harness.oracle.trial import Trial


@dataclass(frozen=True)
class Observation:
    """Each list has one entry for each group of sequences, as [batch, heads, checked row, ...]."""

    problem: Problem
    inputs: Inputs
    expected: list[Expected]
    found: list[Output]

    @cached_property
    def errors(self) -> list[Tensor]:
        """Of the output, over their bounds."""
        return [excess(found.out, wanted.out, wanted.bound) for found, wanted in self._pairs]

    @cached_property
    def row_errors(self) -> list[Tensor]:
        """The worst of each row, its LSE included."""
        return [
            errors.amax(-1).maximum(lse_excess(found, wanted.lse, wanted.lse_bound, wanted.keys_seen == 0))
            for errors, (found, wanted) in zip(self.errors, self._pairs, strict=True)
        ]

    @cached_property
    def fails(self) -> bool:
        return any(bool((errors > 1).any()) for errors in self.row_errors)

    @cached_property
    def has_nan(self) -> bool:
        return any(bool(found.out.isnan().any()) for found in self.found)

    @property
    def _pairs(self) -> list[tuple[Output, Expected]]:
        return list(zip(self.found, self.expected, strict=True))


def lse_excess(found: Output, wanted: Tensor, limit: Tensor, empty: Tensor) -> Tensor:
    if found.lse is None:
        return wanted.new_zeros(wanted.shape[:-1])
    sums = found.lse[..., None]
    return excess(sums.where(~empty | (sums != -math.inf), wanted), wanted, limit)[..., 0]


def observe(
    subject: Subject, problem: Problem, probe: Probe, trial: type[Trial] = Trial
) -> Observation | None:
    """None if the kernel gave nothing that can be compared."""
    inputs = draw_inputs(problem, probe)
    outputs = run(subject, problem, inputs, trial)
    if outputs is None:
        return None
    expected = expect(problem, inputs)
    found = [
        Output(out[:, :, wanted.rows].double(), None if lse is None else lse[:, :, wanted.rows].double())
        for (out, lse), wanted in zip(outputs, expected, strict=True)
    ]
    return Observation(problem, inputs, expected, found)


def run(
    subject: Subject, problem: Problem, inputs: Inputs, trial: type[Trial] = Trial
) -> list[Output] | None:
    try:
        return trial(subject, problem, inputs).run()
    except (Fault, KernelRaised):
        return None
