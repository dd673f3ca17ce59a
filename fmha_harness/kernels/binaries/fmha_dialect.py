"""The command line and report of NVIDIA's `fmha.exe` and `fmhca.exe`, which our own kernels speak too.

The binary is distrusted: its exit code, its verdict and its counts must all agree before a case passes.
"""

import math
import re
import signal
from collections import defaultdict

from fmha_harness.cases.args import Case
from fmha_harness.kernels.binaries.decisive_data import blind_spot
from fmha_harness.kernels.binaries.dialect import BlindSpot, Reading
from fmha_harness.kernels.processes.process import Completed
from fmha_harness.results.outcome import Outcome

_LABELS = (
    "Checks|Tested|Failed|Infs|Device|Elapsed|Fused time|Tensor core|Bandwidth|Margin|Rows checked|Reason"
    "|Recipe error"
)
_LINE = re.compile(rf"\b({_LABELS}) ?\.+: *(.*)")
_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|inf|nan)"

# Signs in the output of a process that did not exit with 0. The first that matches decides.
_SIGNS = (
    (re.compile(r"Unsupported config.*|Unrecognized option.*"), Outcome.UNSUPPORTED),
    (re.compile(r"out of memory|std::bad_alloc|CUBLAS_STATUS_ALLOC_FAILED|CUBLAS error 3\b"), Outcome.OOM),
    (re.compile(r"CUDA error.*|CUBLAS error.*"), Outcome.CRASH),
)
_SIGN_WORDS = "Unsupported config|Unrecognized option|out of memory|bad_alloc|CUDA error|CUBLAS error"

Lines = defaultdict[str, list[str]]


class FmhaDialect:
    keywords: tuple[bytes, ...] = tuple(
        f"Checks.|Tested.|Failed.|Infs.|Device.|{_SIGN_WORDS}".encode().split(b"|")
    )

    def flags(self, case: Case) -> list[str]:
        # Only the verbose form shows infinities, which NVIDIA's check lets through.
        return [*case.to_flags(), "-v", "1"]

    def read(self, completed: Completed) -> Reading:
        lines: Lines = defaultdict(list)
        for label, value in _LINE.findall(completed.stdout):
            lines[label].append(value.strip())
        outcome, message = _outcome_of_report(completed, lines)
        device = lines["Device"][0] if lines["Device"] else None
        return Reading(
            outcome, message, join_output(completed), _metrics(lines), device, completed.returncode
        )

    def blind_spot(self, case: Case) -> BlindSpot | None:
        return blind_spot(case)


def join_output(completed: Completed) -> str:
    return "\n".join(part for part in (completed.stdout.rstrip(), completed.stderr.rstrip()) if part)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"killed by {name}" + (" (perhaps for lack of host memory)" if -code == signal.SIGKILL else "")


def _outcome_of_report(completed: Completed, lines: Lines) -> tuple[Outcome, str]:
    code = completed.returncode or 0
    if code:
        for pattern, outcome in _SIGNS:
            if found := pattern.search(completed.stderr):
                start = completed.stderr.rfind("\n", 0, found.start()) + 1
                return outcome, completed.stderr[start:].partition("\n")[0][:300]
    verdicts = set(lines["Checks"])
    if code < 0 or code > 1 or (code and not verdicts):
        return Outcome.CRASH, describe_exit(code)
    if "FAILED" in verdicts:
        if code == 0:
            return Outcome.NO_VERDICT, "the verdict is FAILED, but the exit code is 0"
        return Outcome.MISMATCH, (lines["Reason"] or ["the kernel's output failed its check"])[0]
    if verdicts not in ({"SUCCESS"}, {"DISABLED"}):
        return Outcome.NO_VERDICT, f"exit code {code} without a clear verdict on a `Checks........:` line"
    if code:
        return Outcome.NO_VERDICT, f"the verdict is {verdicts.pop()}, but the exit code is {code}"
    if verdicts == {"DISABLED"}:
        return Outcome.UNVERIFIED, "the checks were off"
    if infinities := next((count for count in lines["Infs"] if count != "0"), None):
        return Outcome.MISMATCH, f"the verdict is SUCCESS, but the output holds {infinities} Infs"
    if failures := next((count for count in lines["Failed"] if count != "0"), None):
        return Outcome.NO_VERDICT, f"the verdict is SUCCESS, but {failures} elements failed"
    if "0" in lines["Tested"]:
        return Outcome.NO_VERDICT, "the verdict is SUCCESS, but no element was tested"
    return Outcome.PASSED, ""


# Name, pattern and factor. The terse `Elapsed` of fmhca.exe has no unit: it is the milliseconds of all runs.
_METRICS = [
    (name, re.compile(pattern.replace("#", f"({_NUMBER})"), re.MULTILINE), factor)
    for name, pattern, factor in (
        ("time_us", r"^(?:Elapsed|Fused time): # ?us", 1),
        ("time_us", r"^Fused time: # ?ms", 1000),
        ("total_time_us", r"^Elapsed: # \(", 1000),
        ("tflops", r"# Tflop/s", 1),
        ("gb_per_s", r"# GB/s", 1),
        ("tested", r"^Tested: #", 1),
        ("margin", r"^Margin: #", 1),
        ("recipe_error", r"^Recipe error: #", 1),
        ("rows_checked", r"^Rows checked: #", 1),
        ("rows", r"^Rows checked: \d+ of #", 1),
    )
]


def _metrics(lines: Lines) -> dict[str, float]:
    text = "\n".join(f"{label}: {values[0][:200]}" for label, values in lines.items() if values)
    found = ((name, pattern.search(text), factor) for name, pattern, factor in _METRICS)
    values = {name: float(match[1]) * factor for name, match, factor in found if match}
    return {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no inf
