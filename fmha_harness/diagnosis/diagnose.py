"""The diagnosis of one failed case."""

from __future__ import annotations

from fmha_harness.attention.features import switched_on
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops
from fmha_harness.diagnosis.causes import CauseSearch, cause_lines
from fmha_harness.diagnosis.experiments import work
from fmha_harness.diagnosis.heatmaps import error_maps, mask_map
from fmha_harness.diagnosis.location import by_place, by_probe, by_value
from fmha_harness.diagnosis.observation import observe
from fmha_harness.oracle.examine import probes_for
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.sampling import QUICK
from fmha_harness.oracle.subject import Subject
from fmha_harness.results.diagnosis import Diagnosis

MOST_FLOPS = 2e9
"""A larger case is better shrunk first."""
_MOST_QUICK_WORK = 3e7
"""A search has many larger cases, and the experiments for each would take longer than its whole tier."""
_MODELLED = ("fp16", "fp16_fp32", "bf16", "fp32")


def is_modelled(case: FmhaArgs) -> bool:
    """Whether the case is plain forward attention, whose right answer is the float64 reference."""
    special = (case.recipe, case.quantizer, case.backward, case.dropout_p)
    return case.precision in _MODELLED and not any(special)


def diagnose(subject: Subject, case: FmhaArgs) -> Diagnosis | None:
    """Calls the kernel again. None unless a value of its output is wrong, in a case that we can model."""
    only_described = case.probe == QUICK and work(case) > _MOST_QUICK_WORK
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
    probes = probes_for(subject.problem(case._replace(probe=None)))  # a cause must explain them all
    # Every formula costs a reference, so a quick case's few rows will do, if the failure shows in them.
    for sampling in (QUICK, None):
        problem = subject.problem(case._replace(probe=sampling))
        observations = [seen for probe in probes if (seen := observe(subject, problem, probe))]
        if failed := [s for s in observations if s.fails and case.probe in (None, s.inputs.probe.name)]:
            break
    else:
        return None
    # Where the kernel raises on a probe, no formula explains all that it does.
    inquires = len(observations) == len(probes) and not only_described
    inquiry = CauseSearch(subject, observations) if inquires else None
    causes = inquiry.causes() if inquiry else []
    name = causes[0].name if len(causes) == 1 else None
    lines, maps = list(cause_lines(causes)), error_maps(failed[0])
    may_be_mask = any(seen.fails and seen.inputs.probe.coded for seen in observations)
    if inquiry and may_be_mask and all(c.of_mask for c in causes) and (difference := inquiry.mask()):
        lines.append(f"mask: {difference}")
        maps.append(mask_map(difference))
        name = name or "mask"
    pattern = [*by_place(failed[0]), *(() if name else by_value(failed[0])), *by_probe(observations)]
    return {"cause": name, "lines": [*lines, *pattern], "maps": maps}
