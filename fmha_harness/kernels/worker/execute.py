"""Runs one fmha command line on a loaded kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import pairwise

import torch
from msgspec import structs

from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.calling import KernelRaised, synchronize
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.devices.device import HOST_MEMORY
from fmha_harness.diagnosis.diagnose import diagnose
from fmha_harness.errors import CaseError, SetupError
from fmha_harness.kernels.case_flags import case_flags, read_case
from fmha_harness.kernels.python.limits import size_refusal
from fmha_harness.kernels.python.protocol import Answer, Explanation, GpuNotes
from fmha_harness.kernels.worker.failures import (
    kernel_raised,
    on_probe,
    oracle_raised,
    unsupported,
    without_result,
    without_room,
)
from fmha_harness.kernels.worker.path_recorder import PathRecorder
from fmha_harness.kernels.worker.verdict import verdict
from fmha_harness.kernels.worker.watch import profiler_failure, torchs_attention
from fmha_harness.oracle.examine import examine
from fmha_harness.oracle.subject import Subject, intercepted
from fmha_harness.oracle.timing import time_runs
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import printable


def execute(subject: Subject, flags: Sequence[str], *, watch: bool = False, hint: bool = True) -> Answer:
    """`watch` names the path that the kernel takes. A `hint` for a failure costs several more launches."""
    had_simulator = _take_notes(subject).simulated  # which also drops the notes of a diagnosis
    recorder = PathRecorder(subject.function, watch=watch)
    answer = _attempt(subject, flags, recorder, hint=hint)
    if (check := answer.reading.limit) and not subject.claims.contiguous:
        answer = _on_contiguous_tensors(subject, check, lambda: _attempt(subject, flags, recorder, hint=hint))
    if answer.reading.outcome is Outcome.OOM and read_case(flags).probe in FAR_PROBES:
        answer = without_room(answer)
    notes = _take_notes(subject)
    if notes.simulated and not had_simulator:  # it imported Triton only in this call
        return execute(subject, flags, watch=watch, hint=hint)
    reading = replace(answer.reading, path=recorder.path, autotune=notes.autotune, coverage=notes.coverage)
    return structs.replace(
        answer,
        reading=replace(reading, device=notes.simulated or reading.device),
        borrowed=torchs_attention(recorder.marks),
        profiler_failure=profiler_failure(recorder.marks),
        is_simulated=bool(notes.simulated),
        warnings=notes.warnings,
    )


def _on_contiguous_tensors(subject: Subject, check: str, attempt: Callable[[], Answer]) -> Answer:
    """If the check was of strides, the kernel gets only contiguous tensors from now on."""
    claims, subject.claims = subject.claims, replace(subject.claims, contiguous=True)
    answer = attempt()
    if answer.reading.limit:
        subject.claims = claims
        return answer
    return structs.replace(answer, reading=replace(answer.reading, limit=check))


def _take_notes(subject: Subject) -> GpuNotes:
    return subject.gpu.take_notes() if subject.gpu else GpuNotes()


def refusal(subject: Subject, case: FmhaArgs) -> str | None:
    try:
        reason = subject.refusal(case)
    except (CaseError, SetupError):
        raise
    except Exception as error:
        raise SetupError(f"the kernel's `refuses` raised {error!r}; mend it") from None
    return printable(str(reason)) if reason else None


def _attempt(subject: Subject, flags: Sequence[str], recorder: PathRecorder, *, hint: bool) -> Answer:
    try:
        case = read_case(flags)
        if case.extra_flags:
            return _unrecognized(case.extra_flags[0])
        if reason := _too_large(subject, case) or refusal(subject, case):
            return unsupported(reason)
        for earlier in case.after or ():
            # Only its calls matter, unless it was never made, or has left the process of no use.
            answer = execute(subject, earlier.split(), hint=False)
            if answer.spent or answer.code == 255:
                return answer
        verbosity = [value for flag, value in pairwise(flags) if flag == "-v"]
        return _run(subject, case, recorder, verbose=verbosity[-1:] != ["0"], hint=hint)
    except CaseError as error:
        text = f"Invalid option: {error}{'.' * (not str(error).endswith('?'))} Aborting!"
        return without_result(Outcome.UNSUPPORTED, 255, text)
    except SetupError:
        raise
    except KernelRaised as raised:
        return kernel_raised(subject, raised)
    except Exception as error:
        return oracle_raised(subject, error)


def _too_large(subject: Subject, case: FmhaArgs) -> str | None:
    try:
        device = subject.device(case)
    except SetupError:  # the kernel's own refusal may say more
        return None
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else HOST_MEMORY
    return size_refusal(case, memory, on_cpu=device.type == "cpu")


def _unrecognized(flag: str) -> Answer:
    near = get_close_matches(flag[:80], FmhaArgs.table.flags, n=1)
    hint = f"Did you mean {near[0]}?" if near else "`fmha-harness run --help` lists the flags."
    return without_result(Outcome.UNSUPPORTED, 255, f"Unrecognized option: {flag}. Aborting!\n{hint}")


def _run(subject: Subject, case: FmhaArgs, recorder: PathRecorder, *, verbose: bool, hint: bool) -> Answer:
    problem = subject.problem(case)
    with intercepted(subject, recorder):
        result = None if case.skip_checks else examine(subject, problem, hints=hint)
    asked = case.skip_checks or case.runs or case.warm_up_runs is not None or not verbose
    is_telling = not (result and result.fault) and not getattr(subject, "is_isolated", False)
    simulated = subject.gpu.simulated if subject.gpu else None
    times = time_runs(subject, problem) if asked and is_telling and not simulated else []
    answer = verdict(problem, result, times, simulated, verbose=verbose)
    if result and result.fault:
        reading = replace(answer.reading, fault=result.fault.kind, **on_probe(result.evidence.probes[-1]))
        return structs.replace(answer, reading=reading)
    return answer


def explain(subject: Subject, flags: Sequence[str]) -> Explanation:
    """Diagnoses a case whose verdict has been given already, and which nothing here may change."""
    case = read_case(flags)
    try:
        if subject.claims.own_checks and not subject.claims.contiguous:  # it may refuse one of the probes
            execute(subject, case_flags(case._replace(probe="strided", after=())), hint=False)
        with intercepted(subject, PathRecorder(subject.function, watch=False)):
            diagnosis = diagnose(subject, case)
        synchronize(subject.device(case))  # an experiment may have broken the device
    except Exception as error:
        line = printable(f"no diagnosis, since the experiments ended in {error!r}"[:300])
        return Explanation({"cause": None, "lines": [line], "maps": []}, spent=True)
    return Explanation(diagnosis)
