"""The diagnosis of one failed case."""

from __future__ import annotations

from fmha_harness.attention.features import switched_on
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.oracle.diagnosis.causes import Inquiry
from fmha_harness.oracle.diagnosis.formula import Formula
from fmha_harness.oracle.diagnosis.heatmaps import error_maps, mask_map
from fmha_harness.oracle.diagnosis.location import by_place, by_probe
from fmha_harness.oracle.diagnosis.observation import observe
from fmha_harness.oracle.diagnosis.readback import mask_difference
from fmha_harness.oracle.examine import probes_for
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.sampling import QUICK
from fmha_harness.oracle.subject import Subject
from fmha_harness.results.diagnosis import Diagnosis

MOST_FLOPS = 2e9
"""A larger case is better shrunk first."""
_MODELLED = ("fp16", "fp16_fp32", "bf16", "fp32")


def is_modelled(case: FmhaArgs) -> bool:
    """Whether the case is plain forward attention, whose right answer is the float64 reference."""
    special = (case.recipe, case.quantizer, case.kv_precision, case.backward, case.dropout_p)
    return case.precision in _MODELLED and not any(special)


def diagnose(subject: Subject, case: FmhaArgs) -> Diagnosis | None:
    """Calls the kernel again. None unless a value of its output is wrong, in a case that we can model."""
    case = case._replace(probe=None) if case.probe == QUICK else case
    named = all_probes().get(case.probe or "noise")
    too_large = flops(case._replace(runs=None, warm_up_runs=None)) > MOST_FLOPS
    if (
        not is_modelled(case)
        or too_large
        or named is None
        or named.on_request
        or any(f.expects_error for f in switched_on(case))
    ):
        return None
    problem = subject.problem(case)
    observations = [seen for probe in probes_for(problem) if (seen := observe(subject, problem, probe))]
    failed = [seen for seen in observations if seen.fails]
    if not failed:
        return None
    cause = Inquiry(subject, observations).cause()
    lines, maps = [f"cause: {cause.text}"] if cause else [], error_maps(failed[0])
    name = cause.name if cause else None
    may_be_mask = any(seen.inputs.probe.coded for seen in failed) or len(observations) == 1
    worth_reading = cause.of_mask if isinstance(cause, Formula) else cause is None and may_be_mask
    if worth_reading and (difference := mask_difference(subject, failed[0])):
        lines.append(f"mask: {difference}")
        maps.append(mask_map(difference))
        name = name or "mask"
    return {"cause": name, "lines": [*lines, *by_place(failed[0]), *by_probe(observations)], "maps": maps}
