"""The answer for a case that ended in an exception: the kernel's, or one of ours."""

from __future__ import annotations

import re
from typing import Any

from fmha_harness.calling import KernelRaised, synchronize
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.python.protocol import Answer
from fmha_harness.kernels.worker.own_checks import OwnLimit, failed_check, is_in_backward
from fmha_harness.kernels.worker.ownership import kernel_trace, trace_from
from fmha_harness.kernels.worker.raised_at import error_text, kernel_line
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.subject import Subject
from fmha_harness.results.outcome import Outcome
from fmha_harness.simulator.errors import NotSimulated
from fmha_harness.wording import printable

_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to|unable to) allocate|RESOURCE_EXHAUSTED|bad_alloc", re.IGNORECASE
)
_IN_THE_ORACLE = "in the harness's oracle, not in the kernel"
_DEVICE_ERROR = re.compile(
    r"(CUDA|HIP|CUBLAS|cuDNN)[ _](error|failure|STATUS)|Triton Error|illegal (memory|instr)"
)


def without_result(outcome: Outcome, code: int, text: str, *, spent: bool = False, **more: Any) -> Answer:
    """`more` are fields of the reading."""
    text = printable(text)
    reading = Reading(outcome, text.partition("\n")[0], text.rstrip(), exit_code=code, **more)
    return Answer(reading, stderr=text, spent=spent)


def unsupported(reason: str) -> Answer:
    return without_result(Outcome.UNSUPPORTED, 2, f"Unsupported config: {reason}")


def without_room(answer: Answer) -> Answer:
    """For a case with far offsets that ran out of memory, which is no fault of the kernel's."""
    is_ours = _IN_THE_ORACLE in answer.reading.message
    reason = "the device lacks the memory" if is_ours else "it copies its whole input, which is gigabytes"
    return without_result(Outcome.SKIPPED, 2, reason)


def kernel_raised(subject: Subject, raised: KernelRaised) -> Answer:
    error = raised.__cause__ or raised
    # One from an isolated kernel brings its trace, and the state of its device, with it.
    summary, trace = _summary(error), getattr(error, "kernel_trace", None) or kernel_trace(error)
    line = getattr(error, "kernel_line", None) or kernel_line(error)
    where = {"line": line and printable(str(line)), **on_probe(raised.probe)}
    if isinstance(error, SetupError):
        raise error
    if check := _own_limit(subject, error):
        return without_result(Outcome.UNSUPPORTED, 2, f"Unsupported config: {check}", limit=check)
    if isinstance(error, NotSimulated):
        return without_result(Outcome.UNVERIFIED, 2, f"{error}; check this case on a real GPU")
    if isinstance(error, NotImplementedError):
        return without_result(Outcome.UNSUPPORTED, 2, f"Unsupported config: {summary}", **where)
    if _is_out_of_memory(error):
        return without_result(Outcome.OOM, 1, f"out of memory: {summary}", spent=True)
    if _DEVICE_ERROR.search(summary) or getattr(error, "broke_device", False) or _device_is_broken(subject):
        return without_result(Outcome.CRASH, 1, f"CUDA error: {summary}\n{trace}", spent=True, **where)
    text = f"raised {summary}\n{trace}"
    if hint := raised.hint:
        text += f"Hint..........: {hint.text}"
        where |= {"hint": hint.text, "assumptions": list(hint.assumptions)}
    return without_result(Outcome.ERROR, 1, text, **where)


def on_probe(name: str | None) -> dict[str, Any]:
    """The fields of a reading that say on which inputs it failed."""
    probe = all_probes().get(name or "")
    return {"probe": name, "hostile": bool(probe and probe.is_hostile)}


def _own_limit(subject: Subject, error: BaseException) -> str | None:
    if isinstance(error, OwnLimit):
        return printable(str(error))
    return failed_check(error) if subject.claims.own_checks and is_in_backward(error) else None


def oracle_raised(subject: Subject, error: Exception) -> Answer:
    """Each call of the kernel waits for the device, so even a device's error here is not the kernel's."""
    summary, trace = _summary(error), trace_from(error, error.__traceback__)
    if _is_out_of_memory(error):
        text = f"out of memory: {_IN_THE_ORACLE}: {summary}"
        return without_result(Outcome.OOM, 1, text, spent=True)
    text = f"the harness's oracle failed, which is no verdict on the kernel: {summary}\n{trace}"
    return without_result(Outcome.ERROR, 2, text, spent=_device_is_broken(subject))


def _summary(error: BaseException) -> str:
    return error_text(error)[:500]


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(_summary(error)))


def _device_is_broken(subject: Subject) -> bool:
    """After a sticky error, every call on the device fails until the process ends."""
    try:
        synchronize(subject.device(FmhaArgs()))
    except RuntimeError:
        return True
    return False
