"""The oracle's verdict on one case: every probe in turn, until one finds a fault."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fmha_harness.cases.meaning import flops
from fmha_harness.contract.limits import is_quantized
from fmha_harness.errors import CaseError, suggest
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
    probes, named = all_probes(), problem.case.probe
    if named is None:
        large = is_large(problem)
        return [
            probe for probe in probes.values() if not probe.on_request and (probe.when_large or not large)
        ]
    if named not in probes:
        raise CaseError(f"-x-probe {named} is not known; {suggest(named, probes)}")
    return [probes[named]]


def examine(subject: Subject, problem: Problem) -> Examination:
    evidence = Evidence(rows=problem.heads * sum(group.sequences * group.queries for group in problem.groups))
    for probe in probes_for(problem):
        evidence.probes.append(probe.name)
        try:
            _try(subject, problem, probe, evidence)
        except Fault as fault:
            return Examination(evidence, fault.with_traceback(None))  # the frames hold the tensors
    return Examination(evidence)


def _try(subject: Subject, problem: Problem, probe: Probe, evidence: Evidence) -> None:
    inputs = draw_inputs(problem, probe)
    expected = expect(problem, inputs)
    if probe.name == "noise" and is_quantized(problem.case):
        evidence.recipe_error = recipe_error(problem, inputs, expected)
    if problem.case.epsilon == 0:
        expected = [_exact(wanted) for wanted in expected]
    evidence.rows_checked = max(evidence.rows_checked, sum(wanted.lse.numel() for wanted in expected))
    Trial(subject, problem, inputs).check(expected, evidence, repeat=not is_large(problem))


def _exact(wanted: Expected) -> Expected:
    """`-epsilon 0` asks for no error at all. No other epsilon means anything: the bound is derived."""
    return replace(wanted, bound=torch.zeros_like(wanted.bound))
