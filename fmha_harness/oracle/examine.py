"""The oracle's verdict on one case: every probe in turn, until one finds a fault."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fmha_harness.cases.geometry import flops
from fmha_harness.contract.limits import is_quantized
from fmha_harness.errors import CaseError, suggest
from fmha_harness.oracle.backward.trial import GradientTrial
from fmha_harness.oracle.dropout.recovery import MASK_PROBE, recover_mask
from fmha_harness.oracle.expected import Expected, expect
from fmha_harness.oracle.finding import Evidence, Fault
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import Probe, all_probes
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.recipe_error import recipe_error
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial

LARGE_FLOPS = {"cpu": 5e9, "cuda": 5e12}
"""Above this, the kernel itself is the cost: the case gets two probes and no repeats."""


@dataclass(frozen=True)
class Examination:
    evidence: Evidence
    fault: Fault | None = None
    """Found by the last of `evidence.probes`."""


def is_large(problem: Problem) -> bool:
    once = problem.case._replace(runs=None, warm_up_runs=None)
    return flops(once) > LARGE_FLOPS[problem.oracle_device.type]


def probes_for(problem: Problem) -> list[Probe]:
    probes, named, backward = all_probes(), problem.case.probe, problem.case.backward
    if named is None:
        large = is_large(problem)
        usual = [p for p in probes.values() if not p.on_request and (backward or not p.backward_only)]
        return [probe for probe in usual if probe.when_large or not large]
    if named == MASK_PROBE.name and problem.case.dropout_p:  # it runs first in every such case
        return [probes["noise"]]
    if named not in probes:
        raise CaseError(f"-x-probe {named} is not known; {suggest(named, probes)}")
    # A backward case never passes on its output alone.
    return [probes[named], *[probes["noise"]] * (backward and not probes[named].gradients)]


def examine(subject: Subject, problem: Problem) -> Examination:
    evidence = Evidence(rows=problem.heads * sum(group.sequences * group.queries for group in problem.groups))
    probes, kept = probes_for(problem), None
    try:
        if problem.case.dropout_p:
            evidence.probes.append(MASK_PROBE.name)
            kept = recover_mask(subject, problem, evidence)
        for probe in probes:
            evidence.probes.append(probe.name)
            _try(subject, problem, probe, kept, evidence)
    except Fault as fault:
        return Examination(evidence, fault.with_traceback(None))  # the frames hold the tensors
    return Examination(evidence)


def _try(
    subject: Subject, problem: Problem, probe: Probe, kept: list[Tensor] | None, evidence: Evidence
) -> None:
    inputs = draw_inputs(problem, probe)
    if kept is not None:
        batches = [replace(batch, kept=mask) for batch, mask in zip(inputs.batches, kept, strict=True)]
        inputs = replace(inputs, batches=batches)
    expected = expect(problem, inputs)
    if probe.name == "noise" and is_quantized(problem.case):
        evidence.recipe_error = recipe_error(problem, inputs, expected)
    if problem.case.epsilon == 0:
        expected = [_exact(wanted) for wanted in expected]
    evidence.rows_checked = max(evidence.rows_checked, sum(wanted.lse.numel() for wanted in expected))
    differentiates = problem.case.backward and probe.gradients
    trial = (
        GradientTrial(subject, problem, inputs, expected)
        if differentiates
        else Trial(subject, problem, inputs)
    )
    trial.check(expected, evidence, repeat=not is_large(problem))


def _exact(wanted: Expected) -> Expected:
    """`-epsilon 0` asks for no error at all. No other epsilon means anything: the bound is derived."""
    return replace(wanted, bound=torch.zeros_like(wanted.bound))
