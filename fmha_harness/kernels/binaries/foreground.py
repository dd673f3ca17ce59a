"""Runs a binary for `fmha-harness run`: with the user's own flags, and with its output on the terminal."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.errors import CaseError
from fmha_harness.kernels.binaries.binary import launch_decisively, require_executable
from fmha_harness.kernels.binaries.dialect import Dialect, Reading
from fmha_harness.kernels.binaries.dialect_file import find_dialect
from fmha_harness.kernels.binaries.fmha_dialect import FmhaDialect
from fmha_harness.kernels.processes.process import Completed
from fmha_harness.project import current_root
from fmha_harness.results.outcome import Outcome
from fmha_harness.wording import printable


def run_binary(path: Path, case: Case | None, flags: Sequence[str]) -> int:
    """`flags` follow those of `case`. Where one launch is decisive, this process becomes the binary."""
    require_executable(path)
    own = find_dialect(path.name, (Path.cwd(), current_root()))
    if own and case and (reason := own.refusal(case)):
        raise CaseError(f"{path.name} can't run this case: {reason}")
    argv = [str(path), *(() if case is None else own.flags(case) if own else case.to_flags()), *flags]
    dialect: Dialect = own or FmhaDialect()
    whole: Case | None = None
    with suppress(CaseError):  # the binary has its own words for flags that make no case
        if own:
            whole = case and case._replace(extra_flags=(*case.extra_flags, *flags))
        else:
            is_cross = path.name == "fmhca.exe" or "-s-kv" in argv
            whole = (FmhcaArgs if is_cross else FmhaArgs).from_flags(argv[1:])
    if whole is None or not dialect.blind_spot(whole):
        os.execv(path, argv)

    def launch(asked: Case) -> Reading:
        if asked == whole:
            return _shown(argv, dialect)
        second = [str(path), *dialect.flags(asked)]
        print(f"Zeros might have passed too, so it runs again: {shlex.join(second)}", file=sys.stderr)
        return _shown(second, dialect)

    reading = launch_decisively(whole, dialect, launch)
    if reading.outcome is not Outcome.PASSED:
        print(f"{reading.outcome}: {printable(reading.message)}", file=sys.stderr)
    code = reading.exit_code or int(reading.outcome.fails)
    return code if code >= 0 else 128 - code


def _shown(argv: Sequence[str], dialect: Dialect) -> Reading:
    ended = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False)
    print(ended.stdout, end="", flush=True)
    print(ended.stderr, end="", file=sys.stderr, flush=True)
    return dialect.read(Completed(ended.returncode, printable(ended.stdout), printable(ended.stderr)))
