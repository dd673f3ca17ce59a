"""Runs one fmha command line on a loaded kernel, and answers as the binary would."""

from __future__ import annotations

import re
import signal
import statistics
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import pairwise

import torch

from fmha_harness.attention.precision.recipes import with_recipe
from fmha_harness.cases.args import FmhaArgs, FmhcaArgs
from fmha_harness.errors import CaseError, SetupError
from fmha_harness.oracle.examine import Examination, examine
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.subject import KernelRaised, Subject, synchronize
from fmha_harness.oracle.timing import time_runs, visible_flops
from fmha_harness.results.outcome import Outcome

_TRACE_END = 4000
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|RESOURCE_EXHAUSTED|bad_alloc", re.IGNORECASE
)
_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP|CUBLAS|cuDNN)[ _](error|failure|STATUS)|Triton Error|illegal (memory|instr)"
)


@dataclass(frozen=True)
class Answer:
    code: int
    """The binary's exit code. Negative for a signal."""
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome | None = None
    """Set where there is no result to judge."""
    spent: bool = False
    """The process can't be trusted with another case."""


def read_case(flags: Sequence[str]) -> FmhaArgs:
    return with_recipe((FmhcaArgs if "-s-kv" in flags else FmhaArgs).from_flags(flags).as_fmha())


def execute(subject: Subject, flags: Sequence[str]) -> Answer:
    try:
        case = read_case(flags)
        if case.extra_flags:
            near = get_close_matches(case.extra_flags[0][:80], FmhaArgs.table.flags, n=1)
            hint = f"Did you mean {near[0]}?" if near else "`fmha-harness run --help` lists the flags."
            return _refused(255, f"Unrecognized option: {case.extra_flags[0]}. Aborting!\n{hint}")
        if reason := subject.refusal(case):
            return _refused(-signal.SIGABRT, f"Unsupported config: {reason}")
        problem = subject.problem(case)
        verbosity = [value for flag, value in pairwise(flags) if flag == "-v"]
        return _run(subject, problem, verbose=verbosity[-1:] != ["0"])
    except CaseError as error:
        return _refused(255, f"Invalid option: {error}{'.' * (not str(error).endswith('?'))} Aborting!")
    except SetupError:
        raise
    except KernelRaised as raised:
        return _failure(subject, raised.__cause__ or raised)
    except Exception as error:  # out of memory, or a device that the kernel left broken
        return _failure(subject, error)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def _refused(code: int, message: str) -> Answer:
    return Answer(code, stderr=message, outcome=Outcome.UNSUPPORTED)


def _run(subject: Subject, problem: Problem, *, verbose: bool) -> Answer:
    case = problem.case
    result = None if case.skip_checks else examine(subject, problem)
    failed = bool(result and result.fault)
    timed = not failed and (case.skip_checks or case.runs or case.warm_up_runs is not None or not verbose)
    times = time_runs(subject, problem) if timed else []
    blind = bool(result and not (failed or result.evidence.decisive or result.evidence.all_zero))
    verdict = ("Checks", "DISABLED" if result is None or blind else "FAILED" if failed else "SUCCESS")
    lines: list[tuple[str, object]] = [verdict]
    if verbose:
        lines = [("Device", device_name(problem.device)), *(_evidence(result) if result else []), verdict]
    if times:
        median = statistics.median(times)
        rate = f"{visible_flops(problem) / median / 1e6:.4g} Tflop/s"
        timing = [("Fused time ", f"{median:.6f} us"), ("Tensor core ", rate)]
        lines += timing if verbose else [("Elapsed ", f"{median:.6f} us, {rate}")]
    banner = f"case={case.id} layout={problem.layout} precision={problem.precision}"
    report = "\n".join([banner, *(f"{label:.<14}: {value}" for label, value in lines)])
    if blind:
        return Answer(0, report, "at this precision and length even zeros would pass", Outcome.UNVERIFIED)
    return Answer(int(failed), report)


def _evidence(result: Examination) -> list[tuple[str, object]]:
    evidence = result.evidence
    lines: list[tuple[str, object]] = [
        ("Probes", " ".join(evidence.probes)),
        ("Rows checked", f"{evidence.rows_checked} of {evidence.rows}"),
        ("Tested", evidence.tested),
        ("Failed", evidence.failed),
        ("Infs", evidence.infs),
        ("Margin", f"{evidence.margin:.6g}"),
    ]
    if evidence.recipe_error is not None:
        lines.append(("Recipe error", f"{evidence.recipe_error:.4g}"))
    if evidence.gradients:
        lines.append(("Gradients", " ".join(evidence.gradients)))
    if evidence.dropped:
        lines.append(("Dropped", f"{evidence.dropped[0]} of {evidence.dropped[1]} weights"))
    if result.fault:
        lines.append(("Fault", f"{result.fault.kind} in probe {evidence.probes[-1]}"))
        lines.append(("Reason", f"probe {evidence.probes[-1]}: {result.fault}"))
        lines += [("Also", detail) for detail in result.fault.details]
    return lines


def _failure(subject: Subject, error: BaseException) -> Answer:
    summary = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    if isinstance(error, NotImplementedError):
        return _refused(-signal.SIGABRT, f"Unsupported config: {summary}")
    frames = error.__traceback__.tb_next if error.__traceback__ else None  # from the kernel's own first frame
    trace = "".join(traceback.format_exception(type(error), error, frames))
    if (excess := len(trace) - 2 * _TRACE_END) > 0:  # a compiler's error ends in pages of generated code
        trace = f"{trace[:_TRACE_END]}\n[{excess} characters left out]\n{trace[-_TRACE_END:]}"
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(summary):
        return Answer(1, stderr=f"out of memory: {summary}\n{trace}", outcome=Outcome.OOM, spent=True)
    if _DEVICE_ERROR.search(summary) or _device_is_broken(subject):
        return Answer(1, stderr=f"CUDA error: {summary}\n{trace}", outcome=Outcome.CRASH, spent=True)
    return Answer(1, stderr=f"raised {summary}\n{trace}", outcome=Outcome.ERROR)


def _device_is_broken(subject: Subject) -> bool:
    """After a sticky error, every call on the device fails until the process ends."""
    try:
        synchronize(subject.device(FmhaArgs()))
    except RuntimeError:
        return True
    return False
