"""Runs a launch under another program, such as compute-sanitizer, and reads that program's findings."""

from __future__ import annotations

import re
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.errors import SetupError, suggest
from fmha_harness.kernels.binary import judge, start
from fmha_harness.kernels.dialect import Reading
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.process import Completed, run_to_end
from fmha_harness.results.outcome import Outcome

PRESETS = {
    tool: f"compute-sanitizer --tool {tool} --target-processes all"
    for tool in ("memcheck", "racecheck", "initcheck", "synccheck")
}
_FINDING_CODE = 86
"""No kernel exits with it."""
_EXIT_OPTION = "--error-exitcode"
_TAKE_EXIT_OPTION = ("compute-sanitizer", "valgrind")
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: [1-9].*")
_FIRST_FINDING = re.compile(
    r"^(?:==\d+==|=========) +"
    r"((?:Invalid|Uninitialized|Conditional jump|Use of|Barrier|Error:|Program hit).*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Wrapper:
    argv: tuple[str, ...]
    finding_code: int | None = None
    """The exit code by which the wrapper reports a finding."""

    @classmethod
    def parse(cls, text: str) -> Wrapper:
        """Takes a preset, or a command in a shell's quoting. No shell is run."""
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise SetupError(f"the wrapper {text[:80]!r} can't be split into words: {error}") from None
        if not words:
            raise SetupError(f"the wrapper is empty; give a command, or one of {', '.join(PRESETS)}")
        words[:1] = PRESETS.get(words[0].lower(), "").split() or words[:1]
        tool = next((at for at, word in enumerate(words) if Path(word).name in _TAKE_EXIT_OPTION), None)
        if tool is None:
            return cls(tuple(words))
        # These tools exit as their target does unless told otherwise, and 0 and 1 are the target's own.
        code, kept, rest = _FINDING_CODE, [], iter(words[tool + 1 :])
        for word in rest:
            if word.partition("=")[0] != _EXIT_OPTION:
                kept.append(word)
            elif re.fullmatch(r"[2-9]|[1-9]\d|1[01]\d", given := word.partition("=")[2] or next(rest, "")):
                code = int(given)
        return cls((*words[: tool + 1], f"{_EXIT_OPTION}={code}", *kept), code)

    def __str__(self) -> str:
        return shlex.join(self.argv)

    def require_program(self) -> None:
        program = self.argv[0]
        if shutil.which(program) is None:
            fix = "it comes with the CUDA toolkit"
            if program != "compute-sanitizer":
                fix = f"for a preset, {suggest(program, PRESETS)}"
            raise SetupError(f"the wrapper {program} is not a program on PATH; {fix}")

    def launch(self, kernel: Kernel, case: Case) -> Reading:
        """Runs the reproducer, so a Python kernel too gets a process of its own for the tool to sum up."""
        argv, keywords = [*self.argv, *kernel.command(case)], (*kernel.dialect.keywords, b" SUMMARY: ")
        try:
            completed = run_to_end(lambda: start(argv, kernel.host, keywords), kernel.host.timeout)
        except OSError as error:
            raise SetupError(
                f"the wrapper {argv[0]} can't be started ({error.strerror}); mend its #! line"
            ) from None
        reading = judge(completed, kernel.dialect, kernel.host.timeout)
        finding = self._finding(completed, reading, kernel)
        return replace(reading, outcome=Outcome.SANITIZER, message=finding) if finding else reading

    def _finding(self, completed: Completed, reading: Reading, kernel: Kernel) -> str | None:
        code = completed.returncode
        if reading.outcome is Outcome.OOM:
            return None  # memcheck counts the failed allocation as an error, but the case deserves its retry
        summary, first = _SUMMARY.search(reading.output), _FIRST_FINDING.search(reading.output)
        if found := (first and first[1]) or (summary and summary[0]):
            return found[:300]
        if code is None or code <= 0:
            return None
        kernel_is_content = not kernel.dialect.read(replace(completed, returncode=0)).outcome.fails
        if code == self.finding_code or kernel_is_content:
            return f"{self.argv[0]} reported a finding (exit code {code})"
        return None
