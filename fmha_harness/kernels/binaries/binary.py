"""A kernel that is an executable, and checks its own numbers: one process for each case."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.filters.rule import Rule
from fmha_harness.filters.verdicts import IfSupported
from fmha_harness.kernels.binaries.dialect import Dialect, Reading
from fmha_harness.kernels.binaries.fmha_dialect import FmhaDialect, join_output
from fmha_harness.kernels.kernel import Host, Kernel
from fmha_harness.kernels.processes.process import Child, Completed, run_to_end
from fmha_harness.kernels.stock import checker
from fmha_harness.kernels.stock.optional import OptionalKernels
from fmha_harness.kernels.stock.table import Selection, read_table
from fmha_harness.results.outcome import Outcome

TABLE_RULE = "kernel_table"
_TABLE_HINT = (
    "a kernel that the table lists for the GPU must run; if this build leaves it out on purpose, "
    "give a table of its own with --kernel-table (in pytest, --fmha-kernel-table)"
)
_BUNDLED_MARK = re.compile(rb"fmha-harness bundled kernel: cuda=([01])")
_LARGEST_BUNDLED = 64 << 20
"""NVIDIA's binary can be hundreds of megabytes; there is no need to read it."""


class BinaryKernel(Kernel):
    kind = "binary"

    def __init__(
        self, name: str, path: Path, host: Host, *, dry_run: bool, dialect: Dialect | None = None
    ) -> None:
        """A dry run never looks at the file, so that its decisions are the same on every machine."""
        super().__init__(name, [path.name, str(path)], host, dry_run=dry_run)
        self.path = path
        self.dialect = dialect or FmhaDialect()
        if not dry_run:
            require_executable(path)
            if (has_cuda := bundled_build(path)) is not None:
                self.bundled, self.can_use_gpu = True, has_cuda
        self.nvidia = not self.bundled and isinstance(self.dialect, FmhaDialect)
        self._optional = OptionalKernels(host.gates)
        if self.nvidia:
            self.declarations = [Rule(self._beyond_the_table, name=TABLE_RULE, only_probes=True)]

    def command(self, case: Case) -> list[str]:
        return [str(self.path), *self.dialect.flags(case)]

    def launch(self, case: Case) -> Reading:
        completed = run_to_end(lambda: self._start(self.command(case)), self.host.timeout)
        reading = read_completed(completed, self.dialect, self.host.timeout)
        if self.nvidia and reading.outcome in (Outcome.CRASH, Outcome.MISMATCH):
            return replace(reading, hint=_checker_hint(case))
        if self.nvidia and reading.outcome is Outcome.UNSUPPORTED and "Unsupported config" in reading.message:
            return replace(reading, hint=_TABLE_HINT)
        return reading

    def verify(self, case: Case, launch: Callable[[Case], Reading]) -> Reading:
        return launch_decisively(case, self.dialect, launch)

    def why_absent(self, case: Case, compute_cap: int, launch: Callable[[Case], Reading]) -> str | None:
        if not self.nvidia or self.host.table is not read_table():  # a user's table says what must run
            return None
        return self._optional.excuse(
            case, compute_cap, lambda sample: launch(sample).outcome is not Outcome.UNSUPPORTED
        )

    def sources(self) -> list[Path]:
        return [self.path]

    def _beyond_the_table(self, case: Case, gpu_compute_cap: int) -> IfSupported | None:
        """Lets NVIDIA's binary lack a kernel that its table does not list for the GPU."""
        table = self.host.table
        return _unless_listed(table.name, table.selection(case), gpu_compute_cap)

    def _start(self, argv: list[str]) -> Child:
        try:
            return start(argv, self.host, self.dialect.keywords)
        except OSError as error:
            require_executable(self.path)
            raise SetupError(
                f"{self.path} can't be started ({error.strerror}); "
                "build it for this machine or, if it is a script, mend its #! line"
            ) from None


@lru_cache(maxsize=4096)  # a plan hears each many times
def _unless_listed(table: str, selection: Selection, compute_cap: int) -> IfSupported | None:
    if not compute_cap or compute_cap in selection.rows:
        return None
    return IfSupported(f"{table} has no {selection.name(compute_cap)} kernel for sm{compute_cap}")


def _checker_hint(case: Case) -> str | None:
    if not isinstance(case, FmhaArgs) or not (objection := checker.objection(case)):
        return None
    nearest = checker.answerable(case)
    return f"{objection}, so the kernel may be right" + (
        f"; it can answer {shlex.join(nearest.to_flags())}" if nearest else ""
    )


def launch_decisively(case: Case, dialect: Dialect, launch: Callable[[Case], Reading]) -> Reading:
    """A pass that zeros would get too counts only after a second launch, with data that zeros fail."""
    first = launch(case)
    if first.outcome is not Outcome.PASSED or not (blind := dialect.blind_spot(case)):
        return first
    if blind.decisive is None:
        return replace(first, outcome=Outcome.UNVERIFIED, message=blind.reason)
    second = launch(blind.decisive)
    if second.outcome is Outcome.PASSED:
        return first
    if second.outcome is Outcome.UNSUPPORTED:
        message = f"{blind.reason}, and it refuses other data: {second.message}"
        return replace(first, outcome=Outcome.UNVERIFIED, message=message)
    note = f"It passed at first, but {blind.reason}. This is its second launch, with other data."
    return replace(second, output=f"{note}\n{second.output}", is_second=True)


def start(argv: Sequence[str], host: Host, keywords: Sequence[bytes]) -> Child:
    env = {**os.environ, **host.variables} if host.variables else None
    return Child(argv, env, host.reaper, keywords=keywords)


def read_completed(completed: Completed, dialect: Dialect, timeout: float) -> Reading:
    if completed.returncode is None:
        return timed_out(completed, timeout)
    if completed.returncode == 127 and "error while loading shared libraries" in completed.stderr:
        raise SetupError(f"{completed.stderr.strip()}; add that library's folder to LD_LIBRARY_PATH")
    return dialect.read(completed)


def timed_out(completed: Completed, seconds: float) -> Reading:
    return Reading(Outcome.TIMEOUT, f"killed after {seconds:g} s without a result", join_output(completed))


def bundled_build(path: Path) -> bool | None:
    """Whether a bundled kernel's file holds the CUDA path. None for any other file."""
    if path.stat().st_size > _LARGEST_BUNDLED or not os.access(path, os.R_OK):
        return None
    mark = _BUNDLED_MARK.search(path.read_bytes())
    return None if mark is None else mark[1] == b"1"


def require_executable(path: Path) -> None:
    if not path.exists():
        if path.parent.name != "bin" or path.name not in ("fmha.exe", "fmhca.exe"):
            raise SetupError(f"{path} does not exist; build it, or mend the path")
        raise SetupError(
            f"{path} does not exist; build the bundled kernel with `fmha-harness build`, "
            "or give pytest --fmha-kernel=PATH or --dry-run"
        )
    if not path.is_file():
        raise SetupError(f"{path} is not a file; name the executable itself")
    if not os.access(path, os.X_OK):
        raise SetupError(f"{path} is not executable; run `chmod +x` on it")
