"""Takes a failure from a report. A report is data: what it names is run only within the user's folder."""

from __future__ import annotations

import os
from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.errors import HarnessError, suggest
from fmha_harness.kernels.names import absolute, adapter_target
from fmha_harness.reporting.triage.run import ReportedRun, case_of
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.result import Result

_NEAR_IDS = 2000


def choose_failure(run: ReportedRun, wanted: str | None) -> tuple[Result, Case]:
    """The one that is named, or else the first that the kernel had a part in."""
    failures = [result for result in run.results if result.outcome.fails or result.outcome is Outcome.XFAILED]
    if wanted is None:
        stale = (Outcome.XFAILED, Outcome.XPASSED)
        chosen = [
            r for r in failures if r.outcome not in stale and (r.executed or r.outcome is not Outcome.ERROR)
        ]
        if not chosen:
            raise HarnessError(f"no kernel failed in {run.path}, so there is nothing to shrink")
    elif not (chosen := [result for result in failures if wanted in (result.id, result.test)]):
        ids = sorted((result.id for result in failures[:_NEAR_IDS]), key=lambda id: wanted not in id)
        fix = suggest(wanted, ids)[:300] if ids else "it has no failure at all"
        raise HarnessError(f"{run.path} has no failed case {wanted[:200]!r}; {fix}")
    case = case_of(chosen[0])
    if case is None:
        raise HarnessError(f"the flags of {chosen[0].id!r} can't be read back; give them as KERNEL FLAGS")
    return chosen[0], case


def trusted_kernel(result: Result, case: Case, folders: list[Path]) -> tuple[str, Path]:
    """The kernel and the folder that it is relative to, if it is an adapter or lies in one of them."""
    name = result.kernel
    source = name.rpartition(":")[0] or name
    is_module = ":" in name and not source.endswith(".py")
    files = [source.replace(".", "/") + end for end in (".py", "/__init__.py")] if is_module else [source]
    if "\0" not in name and not case.extra_flags:
        if "/" not in name and ":" not in name and adapter_target(name):
            return name, folders[0]
        for base in folders:
            paths = (absolute(file, base) for file in files)
            if any(os.path.isfile(path) and any(map(path.is_relative_to, folders)) for path in paths):
                return name, base
    cause = "passes flags that we don't know to" if case.extra_flags else "names, outside of this folder,"
    raise HarnessError(f"the report {cause} the kernel {name[:200]!r}; to run it, name it with --kernel")
