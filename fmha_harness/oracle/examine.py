"""The oracle's verdict on one case: every probe in turn, until one finds a fault."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.attention.features.run import FAR_PROBES, GUARDS
from fmha_harness.attention.formats import is_quantized
from fmha_harness.calling import KernelRaised, synchronize
from fmha_harness.cases.geometry import flops
from fmha_harness.errors import CaseError, suggest
from fmha_harness.oracle.backward.trial import GradientTrial
from fmha_harness.oracle.dropout.recovery import MASK_PROBE, recover_mask
from fmha_harness.oracle.expected import Expected
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.inputs import Inputs, draw_inputs
from fmha_harness.oracle.probes import Probe, all_probes
from fmha_harness.oracle.probes.peaks import PEAKS
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.reference import blocks
from fmha_harness.oracle.remedies import Hint, hint_for, needed_allowances
from fmha_harness.oracle.sampling import QUICK
from fmha_harness.oracle.subject import Subject
from fmha_harness.oracle.trial import Trial, has_many_tiles
from fmha_harness.simulator.errors import NotSimulated

LARGE_FLOPS = {"cpu": 5e9, "cuda": 5e12}
"""Above this, the kernel itself is the cost: the case gets two probes and no repeats."""
_QUICK_THIRD_PROBE, _QUICK_REPEATS = 0.5, 0.2
"""The shares of the seeds on which a quick case gets these."""


@dataclass(frozen=True)
class Examination:
    evidence: Evidence
    fault: Fault | None = None
    """Found by the last of `evidence.probes`."""
    allows: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    """Allowances without which the case fails. One that an earlier case needed is not looked into again."""
    hint: Hint | None = None
    """A declaration under which the case would pass."""


def is_large(problem: Problem) -> bool:
    once = problem.case._replace(runs=None, warm_up_runs=None)
    return flops(once) > LARGE_FLOPS[problem.oracle_device.type]


def probes_for(problem: Problem) -> list[Probe]:
    probes, named, backward = all_probes(), problem.case.probe, problem.case.backward
    skipped = problem.case.skipped_probes
    for name in skipped:
        if name not in (optional := [other for other in (*probes, GUARDS) if other != "noise"]):
            raise CaseError(f"-x-skip-probe can't skip {name}; {suggest(name, optional)}")
    if named in (None, QUICK):
        usual = [probe for probe in probes.values() if not probe.on_request and probe.applies(problem)]
        usual = [probe for probe in usual if probe.name not in skipped]
        always = [probe for probe in usual if probe.always]
        if is_large(problem) or named is None:
            return always if is_large(problem) else usual
        others = [probe for probe in usual if not probe.always and (probe.gradients or not backward)]
        luck = random.Random(problem.case.seed or 0)
        third = [luck.choice(others)] if others else []
        return always + third if luck.random() < _QUICK_THIRD_PROBE else always
    if named == MASK_PROBE.name and problem.case.dropout_p:  # it runs first in every such case
        return [probes["noise"]]
    if named not in probes:
        raise CaseError(f"-x-probe {named} is not known; {suggest(named, [*probes, QUICK])}")
    # A backward case never passes on its output alone.
    return [probes[named], *([probes["noise"]] if backward and not probes[named].gradients else [])]


def examine(subject: Subject, problem: Problem, *, hints: bool = True) -> Examination:
    """Looking for a hint takes further launches, which an expected failure is not worth."""
    passes, allows = partial(_passes, subject), list(problem.claims.allows)
    try:
        found = _examine(subject, problem, probes_for(problem))
    except KernelRaised as raised:
        if hints and not isinstance(
            raised.__cause__, MemoryError | NotImplementedError | NotSimulated | torch.cuda.OutOfMemoryError
        ):
            raised.hint = hint_for(subject, problem, passes, raised=True)
        raise
    if found.fault:
        if stray := found.fault if found.fault.is_about_memory else _stray_write(subject, problem, found):
            return replace(found, fault=stray, allows=allows)
        likeliest_first = partial(passes, first=found.evidence.probes[-1])
        return replace(
            found, allows=allows, hint=hint_for(subject, problem, likeliest_first) if hints else None
        )
    return replace(found, allows=allows, needed=needed_allowances(subject, problem, passes))


def _passes(
    subject: Subject,
    problem: Problem,
    first: str = "",
    only_failed_probe: bool = False,
    most_margin: float = 1.0,
) -> bool | None:
    """The probe named `first` has failed, and so goes ahead."""
    probes = sorted(probes_for(problem), key=lambda probe: probe.name != first)
    try:
        found = _examine(
            subject, problem, probes[:1] if only_failed_probe and probes[0].name == first else probes
        )
    except (KernelRaised, RuntimeError):  # the kernel may have left the device broken
        return None
    return found.fault is None and found.evidence.margin <= most_margin


def _examine(subject: Subject, problem: Problem, probes: list[Probe]) -> Examination:
    evidence, masks = Evidence(rows=problem.rows), None
    try:
        if any(feature.expects_error for feature in problem.features):
            _require_error(subject, problem, probes[0], evidence)
            return Examination(evidence)
        if problem.case.dropout_p:
            evidence.probes.append(MASK_PROBE.name)
            masks = recover_mask(subject, problem, evidence, seeding=_repeats(problem, MASK_PROBE))
        for probe in probes:
            if not (probe.singles_out_keys and evidence.each_key_counted):
                _try(subject, problem, probe, masks, evidence)
        has_peaks = PEAKS in probes or PEAKS.name in problem.case.skipped_probes
        if not evidence.is_decisive and problem.case.probe in (None, QUICK) and not has_peaks:
            _try(subject, problem, PEAKS, masks, evidence)
        elif not evidence.is_decisive and (far := problem.case.probe) in FAR_PROBES:
            _try(subject, problem, replace(PEAKS, name=far, memory=far), masks, evidence)
    except Fault as fault:
        return Examination(evidence, fault.with_traceback(None))  # the frames hold the tensors
    except KernelRaised as raised:
        raised.probe = evidence.probes[-1]
        raise
    return Examination(evidence)


def _stray_write(subject: Subject, problem: Problem, found: Examination) -> Fault | None:
    """In the probes with other strides, which a case with wrong values has not come to."""
    for probe in probes_for(problem):
        if probe.memory != "contiguous" and probe.name not in found.evidence.probes:
            try:
                Trial(subject, problem, draw_inputs(problem, probe)).check_memory()
            except KernelRaised:
                break
            except Fault as fault:
                fault.details.append(f"probe {found.evidence.probes[-1]}: {found.fault}")
                found.evidence.probes.append(probe.name)
                return fault.with_traceback(None)
    return None


def _require_error(subject: Subject, problem: Problem, probe: Probe, evidence: Evidence) -> None:
    evidence.probes.append(probe.name)
    evidence.tested, evidence.rows_checked, evidence.verified = 1, evidence.rows, {"error": True}
    trial = Trial(subject, problem, draw_inputs(problem, probe))
    try:
        trial.launch(trial.calls[0])
    except KernelRaised as raised:
        try:
            synchronize(problem.device)
        except RuntimeError:  # an assert on the device is a crash, and no clean error
            raise raised from raised.__cause__
        trial.calls[0].finish()
    else:
        evidence.failed = 1
        raise Fault(
            "promise", f"it answered, but should have raised an error: {trial.calls[0].arguments['flaw']}"
        )


def _try(
    subject: Subject,
    problem: Problem,
    probe: Probe,
    masks: list[tuple[Tensor, Tensor]] | None,
    evidence: Evidence,
) -> None:
    evidence.probes.append(probe.name)
    inputs = draw_inputs(problem, probe)
    if masks is not None:
        pairs = zip(inputs.batches, masks, strict=True)
        inputs = replace(inputs, batches=[replace(b, kept=mask, kept_rows=rows) for b, (mask, rows) in pairs])
    trial = (GradientTrial if problem.case.backward and probe.gradients else Trial)(subject, problem, inputs)
    may_race = probe.name == "noise" and has_many_tiles(problem)
    is_affordable = not is_large(problem) or (may_race and problem.device.type != "cpu")
    expected = trial.check(evidence, repeat=(may_race or _repeats(problem, probe)) and is_affordable)
    if probe.name == "noise" and is_quantized(problem.case):
        evidence.recipe_error = recipe_error(problem, inputs, expected)
    if probe.name == "noise" and problem.case.probe == QUICK and not problem.case.backward:
        evidence.each_key_counted = all(e.counts_each_key() for e in expected if e.keys_seen.any())


def _repeats(problem: Problem, probe: Probe) -> bool:
    luck = random.Random(f"{problem.case.seed} {probe.name}")
    return problem.case.probe != QUICK or luck.random() < _QUICK_REPEATS


def recipe_error(problem: Problem, inputs: Inputs, expected: list[Expected]) -> float:
    """Exact attention on the decoded inputs against that on the originals, as a relative RMS error."""
    distance = size = 0.0
    for batch, wanted in zip(inputs.batches, expected, strict=True):
        q, k, v = batch.originals or (batch.q, batch.k, batch.v)
        for block in blocks(problem, replace(batch, q=q, k=k, v=v), wanted.rows):
            exact = block.out.flatten(1, 2)
            distance += float((wanted.out[block.index] - exact).square().sum())
            size += float(exact.square().sum())
    return math.sqrt(distance / size) if size else 0.0
