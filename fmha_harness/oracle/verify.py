"""Holds every row of a kernel's results to the reference: a sample in float64, and the rest by a screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fmha_harness.oracle.compare import ZerosTest, check_bias, check_range, compare
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.expected import Expected, expect
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.sampling import affordable_rows, sample_rows
from fmha_harness.oracle.screening import can_screen, suspect_rows

SECOND_CALL, NEW_VALUES = "on a second, identical call", "with new values in the same tensors"
Runs = dict[str | None, list[Output]]
"""The results of each group, by the occasion of the call. The first call has None."""

_FIRST_SUSPECTS = 16
_BUDGETS_FOR_SUSPECTS = 16


def rows_to_check(problem: Problem, inputs: Inputs, *, whole_budget: bool = False) -> list[Tensor]:
    return [
        batch.kept_rows
        if batch.kept_rows is not None and len(batch.kept_rows) < group.queries
        else sample_rows(problem, group, inputs.seed, whole_budget=whole_budget)
        for group, batch in zip(problem.groups, inputs.batches, strict=True)
    ]


def verify(
    problem: Problem, inputs: Inputs, runs: Runs, evidence: Evidence, samples: Sequence[Tensor] | None = None
) -> list[Expected]:
    """Raises `Fault` at the first result that is wrong. Returns the reference of the sampled rows."""
    expected, checked = [], 0
    for group, rows in enumerate(samples or rows_to_check(problem, inputs)):
        batch, found = inputs.batches[group], {occasion: run[group] for occasion, run in runs.items()}
        expected.append(wanted := _compare_rows(problem, group, batch, found, rows, evidence))
        if not len(rows):
            continue
        zeros = ZerosTest().plus(problem, wanted)
        evidence.note_part(group, has_values=zeros.with_values > 0, decisive=zeros.is_decisive)
        if inputs.probe.tests_bias and batch.kept is None:  # dropout's factor may itself be rounded
            for occasion, output in found.items():
                with repeated(occasion):
                    check_bias(problem, output.out[:, :, rows].double(), wanted, evidence)
        left = _compare_other_rows(problem, group, batch, found, rows, evidence)
        checked += len(batch.q) * problem.heads * (batch.group.queries - left)
    evidence.rows_checked = max(evidence.rows_checked, checked)
    return expected


def _compare_rows(
    problem: Problem,
    group: int,
    batch: Batch,
    found: dict[str | None, Output],
    rows: Tensor,
    evidence: Evidence,
) -> Expected:
    if len(rows) < batch.group.queries:
        found = {occasion: output.of_rows(rows) for occasion, output in found.items()}
    wanted = expect(problem, batch, rows, list(found.values()))
    for occasion, output in found.items() if len(rows) else ():
        with repeated(occasion):
            compare(problem, group, output, wanted, evidence)
    return wanted


def _compare_other_rows(
    problem: Problem,
    group: int,
    batch: Batch,
    found: dict[str | None, Output],
    done: Tensor,
    evidence: Evidence,
) -> int:
    """Returns how many rows could not be afforded."""
    left = batch.group.queries - len(done)
    if left and can_screen(problem, batch):
        suspects = suspect_rows(problem, batch, list(found.values()), done)
        most = _FIRST_SUSPECTS + _BUDGETS_FOR_SUSPECTS * affordable_rows(problem, batch.group)
        for rows in (suspects[:_FIRST_SUSPECTS], suspects[_FIRST_SUSPECTS:most]):
            if len(rows):
                _compare_rows(problem, group, batch, found, rows.sort().values, evidence)
        left = len(suspects[most:])
    for occasion, output in found.items() if left and batch.nan_rows is None else ():
        with repeated(occasion):
            check_range(problem, group, output.out, batch.v)
    return left


def telling_rows(problem: Problem, batch: Batch, found: Output, sample: Tensor) -> Tensor:
    """The sample, and the other rows that look the most wrong."""
    if not can_screen(problem, batch):
        return sample
    return torch.cat([sample, suspect_rows(problem, batch, [found], sample)[:_FIRST_SUSPECTS]]).sort().values


@contextmanager
def repeated(occasion: str | None) -> Iterator[None]:
    """Marks a fault that the first call did not have."""
    try:
        yield
    except Fault as fault:
        if occasion is None:
            raise
        kind = fault.kind if fault.is_about_memory else "repeat"
        raise Fault(kind, f"{occasion}, {fault}", fault.details) from None
