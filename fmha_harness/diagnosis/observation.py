"""What a kernel made of one probe's inputs, beside what it should have made."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fmha_harness.calling import KernelRaised
from fmha_harness.oracle.comparison import Output, excess, lse_excess
from fmha_harness.oracle.expected import Expected, expect
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.inputs import Inputs, draw_inputs
from fmha_harness.oracle.probes import Probe
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial
from fmha_harness.oracle.verify import rows_to_check, telling_rows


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
            errors.amax(-1).maximum(lse_errors(found, wanted.lse, wanted))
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


def lse_errors(found: Output, lse: Tensor, limits: Expected) -> Tensor:
    """[batch, heads, row]: the distance from `lse`, over the bound."""
    if found.lse is None:
        return lse.new_zeros(lse.shape[:-1])
    return lse_excess(found.lse, lse, limits.lse_bound, limits.keys_seen)[..., 0]


def observe(
    subject: Subject, problem: Problem, probe: Probe, trial: type[Trial] = Trial
) -> Observation | None:
    """None if the kernel gave nothing that can be compared."""
    inputs = draw_inputs(problem, probe)
    outputs = run(subject, problem, inputs, trial)
    if outputs is None:
        return None
    samples = zip(inputs.batches, outputs, rows_to_check(problem, inputs), strict=True)
    return observation_of(problem, inputs, outputs, [telling_rows(problem, *sample) for sample in samples])


def observation_of(
    problem: Problem, inputs: Inputs, outputs: list[Output], checked_rows: list[Tensor]
) -> Observation:
    expected, found = [], []
    for batch, output, rows in zip(inputs.batches, outputs, checked_rows, strict=True):
        out, lse = output.of_rows(rows)
        found.append(Output(out.double(), None if lse is None else lse.double()))
        expected.append(expect(problem, batch, rows, found[-1:]))
    return Observation(problem, inputs, expected, found)


def run(
    subject: Subject, problem: Problem, inputs: Inputs, trial: type[Trial] = Trial
) -> list[Output] | None:
    try:
        return trial(subject, problem, inputs).run()
    except (Fault, KernelRaised):
        return None
