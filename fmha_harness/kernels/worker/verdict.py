"""The answer for a case that the oracle has examined, with its text in the binary's form."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import torch

from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.python.protocol import Answer
from fmha_harness.oracle.examine import Examination
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.timing import visible_flops
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import printable

_CHECKS = {Outcome.PASSED: "SUCCESS", Outcome.MISMATCH: "FAILED", Outcome.SANITIZER: "FAILED"}
Lines = list[tuple[str, object]]


def verdict(
    problem: Problem,
    result: Examination | None,
    times: Sequence[float],
    simulated: str | None,
    *,
    verbose: bool,
) -> Answer:
    """`result` is None where the checks were off. `simulated` names the GPU, if it was."""
    outcome, message = _outcome_of_examination(problem, result)
    device = simulated or device_name(problem.device)
    metrics = _metrics(result) if result else {}
    if result and _has_no_defined_row(problem, result):
        metrics["rows_checked"] = 0
    lines: Lines = [("Device", device), *(_evidence(result, message) if result else [])] if verbose else []
    lines.append(("Checks", _CHECKS.get(outcome, "DISABLED")))
    if times:
        median = statistics.median(times)
        metrics |= {"time_us": median, "tflops": visible_flops(problem) / median / 1e6}
        time, rate = f"{median:.6f} us", f"{metrics['tflops']:.4g} Tflop/s"
        lines += (
            [("Fused time ", time), ("Tensor core ", rate)] if verbose else [("Elapsed ", f"{time}, {rate}")]
        )
    banner = f"case={problem.case.id} layout={problem.layout} precision={problem.precision}"
    stdout = printable("\n".join([banner, *(f"{label:.<14}: {value}" for label, value in lines)]))
    stderr = message if result and outcome not in _CHECKS else ""
    reading = Reading(
        outcome,
        message,
        output=f"{stdout}\n{stderr}".rstrip(),
        metrics={name: float(value) for name, value in metrics.items() if math.isfinite(value)},
        device=device,
        exit_code=int(outcome.fails),
        allows=result.allows if result else [],
        needed=result.needed if result else [],
        hint=result.hint.text if result and result.hint else None,
        assumptions=list(result.hint.assumptions) if result and result.hint else [],
        line=result.fault.line if result and result.fault else None,
    )
    return Answer(reading, stdout, stderr, fault=result.fault.kind if result and result.fault else None)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def _outcome_of_examination(problem: Problem, result: Examination | None) -> tuple[Outcome, str]:
    if result is None:
        return Outcome.UNVERIFIED, "the checks were off"
    evidence = result.evidence
    if result.fault:
        outcome = Outcome.SANITIZER if result.fault.is_about_memory else Outcome.MISMATCH
        return outcome, printable(f"probe {evidence.probes[-1]}: {result.fault}").partition("\n")[0]
    if not evidence.tested:
        return (
            Outcome.NO_VERDICT,
            "no element was tested: the case has no query whose output could be compared",
        )
    if _has_no_defined_row(problem, result):
        return Outcome.UNVERIFIED, "no row sees a key, and the kernel leaves such rows undefined"
    if not evidence.is_decisive:
        return Outcome.UNVERIFIED, "at this precision and length even zeros would pass"
    return Outcome.PASSED, ""


def _has_no_defined_row(problem: Problem, result: Examination) -> bool:
    return not result.fault and not result.evidence.verified and bool(problem.claims.declares("empty_rows"))


def _metrics(result: Examination) -> dict[str, float]:
    evidence = result.evidence
    recipe = {} if evidence.recipe_error is None else {"recipe_error": float(f"{evidence.recipe_error:.4g}")}
    margin = float(f"{evidence.margin:.6g}")
    rows = {"rows_checked": evidence.whole_rows, "rows": evidence.rows}
    return {"tested": evidence.tested, "margin": margin, **recipe, **rows}


def _evidence(result: Examination, reason: str) -> Lines:
    evidence, fault = result.evidence, result.fault
    lines: Lines = [
        ("Probes", " ".join(evidence.probes)),
        ("Rows checked", f"{evidence.whole_rows} of {evidence.rows}"),
        ("Tested", evidence.tested),
        ("Failed", evidence.failed),
        ("Infs", evidence.infs),
        ("Margin", f"{evidence.margin:.6g}"),
    ]
    optional: Lines = [
        ("Recipe error", evidence.recipe_error is not None and f"{evidence.recipe_error:.4g}"),
        ("Gradients", " ".join(evidence.gradients)),
        ("Dropped", evidence.dropped and f"{evidence.dropped[0]} of {evidence.dropped[1]} weights"),
        ("Allows", " ".join(result.allows)),
        ("Needed", " ".join(result.needed)),
        ("Fault", fault and f"{fault.kind}, on the inputs of the probe {evidence.probes[-1]}"),
        ("Reason", fault and reason),
        *(("Also", detail) for detail in (fault.details if fault else ())),
        ("Hint", result.hint and result.hint.text),
    ]
    return lines + [(label, value) for label, value in optional if value]
