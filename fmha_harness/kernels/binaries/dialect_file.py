"""Finds the dialect file for a program, and holds that file to its contract."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Any

from fmha_harness.attention.features import OWNERS
from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.cases.fields import PRECISION
from fmha_harness.cases.geometry import sequence_groups
from fmha_harness.errors import SetupError, suggest
from fmha_harness.kernels.binaries.dialect import ZEROS_MAY_PASS, BlindSpot, Reading
from fmha_harness.kernels.binaries.fmha_dialect import describe_exit, join_output
from fmha_harness.kernels.processes.process import Completed
from fmha_harness.results.outcome import Outcome

_CARRIED = Path(__file__).parents[2] / "dialects"

_READABLE = ("passed", "unverified", "mismatch", "crash", "oom", "unsupported", "no_verdict")


def find_dialect(program: str, projects: Iterable[Path]) -> DialectFile | None:
    """A project's `dialects/` comes before ours. None means that the program speaks fmha's flags."""
    for folder in dict.fromkeys([*(project / "dialects" for project in projects), _CARRIED]):
        # A folder of this name may belong to something else, whose files must not be run.
        files = [file for file in sorted(folder.glob("[!_]*.py")) if b"fmha_harness" in file.read_bytes()]
        matching = [dialect for dialect in map(DialectFile, files) if dialect.speaks_for(program)]
        if len(matching) > 1:
            raise SetupError(
                f"both {matching[0].path} and {matching[1].path} match {program}; narrow PROGRAMS"
            )
        if matching:
            return matching[0]
    return None


class DialectFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._module = sys.modules[f"_fmha_dialect_{path.stem}"] = ModuleType(f"_fmha_dialect_{path.stem}")
        self._module.__file__ = str(path)
        self._guard(
            lambda: exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(self._module))
        )
        for name in ("PROGRAMS", "PRECISIONS", "flags", "read"):
            if not getattr(self._module, name, None):
                raise self._fault(
                    f"it defines no {name}", "a dialect needs PROGRAMS, PRECISIONS, flags and read"
                )
        self._programs = self._names("PROGRAMS")
        self._precisions = self._names("PRECISIONS", PRECISION.flags)
        self._fields = self._names("FIELDS", FmhaArgs._fields)
        self.keywords = tuple(word.encode() for word in self._names("KEYWORDS"))
        self.device: str | None = getattr(self._module, "DEVICE", None)

    def speaks_for(self, program: str) -> bool:
        return any(fnmatchcase(program, pattern) for pattern in self._programs)

    def refusal(self, case: Case) -> str | None:
        """A field that the dialect would drop makes a skip, or the case would pass without its feature."""
        case = case.as_fmha()
        if case.precision not in self._precisions:
            return f"the dialect has no {case.precision}"
        if dropped := [name for name in needed_fields(case) if name not in self._fields]:
            return f"the dialect has no flag for {dropped[0]}"
        reason = self._guard(self._module.refuses, case) if hasattr(self._module, "refuses") else None
        return str(reason) if reason else None

    def flags(self, case: Case) -> list[str]:
        if self.refusal(case):
            return []  # a skipped case has a command too, but `flags` need not be able to spell it
        flags = self._guard(self._module.flags, case.as_fmha())
        if not isinstance(flags, list | tuple) or not all(isinstance(f, str | int | float) for f in flags):
            raise self._fault(f"flags returned {flags!r:.80}", "return a list of strings")
        return [*map(str, flags), *case.extra_flags]

    def read(self, completed: Completed) -> Reading:
        """The exit code must agree with the file's verdict."""
        code = completed.returncode or 0
        reading = self._guard(self._module.read, completed)
        if not isinstance(reading, Reading) or reading.outcome not in _READABLE:
            fix = f"return Reading(Outcome.PASSED), or another of {', '.join(_READABLE)}"
            raise self._fault(f"read returned {reading!r:.80}", fix)
        outcome, message = Outcome(reading.outcome), reading.message
        if code < 0 and outcome not in (Outcome.OOM, Outcome.UNSUPPORTED):
            outcome, message = Outcome.CRASH, describe_exit(code)
        elif code and not outcome.fails:
            outcome, message = Outcome.NO_VERDICT, f"the verdict is {outcome}, but the exit code is {code}"
        return replace(
            reading, outcome=outcome, message=message, output=join_output(completed), exit_code=code
        )

    def blind_spot(self, case: Case) -> BlindSpot | None:
        if not hasattr(self._module, "decisive"):
            return None
        answer = self._guard(self._module.decisive, case.as_fmha())
        if answer is None or answer == case.as_fmha():
            return None
        if isinstance(answer, str):
            return BlindSpot(answer)
        if not isinstance(answer, FmhaArgs):
            raise self._fault(f"decisive returned {answer!r:.80}", "return None, a case or a reason")
        if reason := self.refusal(answer):
            raise self._fault(f"decisive returned a case that it refuses ({reason})", "mend it")
        return BlindSpot(ZEROS_MAY_PASS, answer)

    def _names(self, attribute: str, known: Collection[str] | None = None) -> list[str]:
        names = getattr(self._module, attribute, ())
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, Collection) or not all(isinstance(name, str) and name for name in names):
            raise self._fault(f"{attribute} is {names!r:.80}", "make it a list of strings")
        for name in names:
            if known is not None and name not in known:
                raise self._fault(f"{attribute} has the unknown {name!r}", suggest(name, known))
        return list(names)

    def _guard(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == str(self.path)]
            raise self._fault(f"{''.join(lines[-1:])}{type(error).__name__}: {error}", "mend it") from None

    def _fault(self, cause: str, fix: str) -> SetupError:
        return SetupError(f"the dialect {self.path} can't be used: {cause}; {fix}")


_ALWAYS_GIVEN = {"precision", "batch", "num_head", "seq_len", "head_dim", "extra_flags"}
_ONLY_NVIDIAS = {*OWNERS["use_tma"].off, "epsilon"}
"""These choose among NVIDIA's kernels, or tune its check. The attention is the same without them."""


def needed_fields(case: FmhaArgs) -> list[str]:
    """Any other field that is set counts, so a new one is refused until a dialect lists it."""
    shortened = any(group.keys != case.seq_len for group in sequence_groups(case))
    matters = {
        "min_seq_len": shortened and not case.kv_lens,
        "fix_s": case.fix_s and shortened,
        "layout": case.layout == "paged_kv",
    }
    return [
        name
        for name, value in case._asdict().items()
        if name not in _ALWAYS_GIVEN | _ONLY_NVIDIAS and matters.get(name, value != case.table.defaults[name])
    ]
