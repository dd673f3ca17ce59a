"""Runs a launch under another program, such as compute-sanitizer, and reads that program's findings."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.devices import memcheck
from fmha_harness.errors import SetupError, suggest
from fmha_harness.kernels.binaries.binary import read_completed, start
from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.kernels.binaries.fmha_dialect import join_output
from fmha_harness.kernels.kernel import Kernel
from fmha_harness.kernels.processes.process import Child, Completed, run_to_end
from fmha_harness.kernels.python.envelope import Envelope
from fmha_harness.kernels.python.protocol import Answer, Unusable
from fmha_harness.kernels.python.warm import WarmKernel, ended_early
from fmha_harness.results.outcome import Outcome

PRESETS = {
    tool: f"compute-sanitizer --tool {tool} --target-processes all"
    for tool in ("memcheck", "racecheck", "initcheck", "synccheck")
}
# Without padding, an overrun of one allocation can land in the next, which is valid memory.
PRESETS["memcheck"] = "compute-sanitizer --tool memcheck --target-processes=all --padding=65536"
_FINDING_CODE = 86
"""No kernel exits with it."""
_EXIT_OPTION = "--error-exitcode"
_TAKE_EXIT_OPTION = ("compute-sanitizer", "valgrind")
_RUNS_MEMCHECK = re.compile(r"(^|[ /])compute-sanitizer (?!.*--tool[ =](?!memcheck))")
"""It is the default tool."""
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: [1-9].*")
_FIRST_FINDING = re.compile(
    r"^(?:==\d+==|=========) +"
    r"((?:Invalid|Uninitialized|Conditional jump|Use of|Barrier|Error: Race|Program hit).*)",
    re.MULTILINE,
)
_TARGET_ENDED = re.compile(
    r"^========= +(?:Error: process didn't terminate successfully|Target application returned an error)",
    re.MULTILINE,
)
"""compute-sanitizer then fails too, whether or not it found anything."""
_TOOL_FAILED = re.compile(r"^========= +(Error: .*)", re.MULTILINE)


@dataclass(frozen=True)
class Wrapper:
    words: tuple[str, ...]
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
        return shlex.join(self.words)

    @property
    def argv(self) -> tuple[str, ...]:
        """What goes ahead of a kernel's command. It sets the variables, so that a reproducer does too."""
        if not _RUNS_MEMCHECK.search(" ".join(self.words)):
            return self.words
        return ("env", *(f"{name}={value}" for name, value in memcheck.VARIABLES.items()), *self.words)

    def require_program(self) -> None:
        program = self.words[0]
        if shutil.which(program) is None:
            fix = "it comes with the CUDA toolkit"
            if program != "compute-sanitizer":
                fix = f"for a preset, {suggest(program, PRESETS)}"
            raise SetupError(f"the wrapper {program} is not a program on PATH; {fix}")

    def launch(self, kernel: Kernel, case: Case) -> Reading:
        """Runs the reproducer, so a Python kernel too gets a process of its own for the tool to sum up."""
        if isinstance(kernel, WarmKernel):
            completed, reading = self._ask(kernel, case)
            is_content = reading.exit_code == 0 and not reading.outcome.fails
        else:
            completed = self._run(kernel, kernel.command(case))
            reading = read_completed(completed, kernel.dialect, kernel.host.timeout)
            is_content = not kernel.dialect.read(replace(completed, returncode=0)).outcome.fails
        finding = self._finding(completed, reading, is_content=is_content)
        if finding:
            return replace(
                reading, outcome=Outcome.SANITIZER, message=finding, exit_code=completed.returncode
            )
        return reading

    def _ask(self, kernel: WarmKernel, case: Case) -> tuple[Completed, Reading]:
        envelope = Envelope()
        completed = self._run(kernel, kernel.run_command(case, "--reply", envelope.seal), envelope.feed)
        completed = replace(completed, stdout=envelope.removed_from(completed.stdout))
        reply, code = envelope.reply(), completed.returncode
        if reply is None:
            return completed, ended_early(completed, kernel.host.timeout)
        if isinstance(reply.body, Unusable):
            raise SetupError(reply.body.message)
        assert isinstance(reply.body, Answer)
        reading = kernel.adopt(reply.body, {Path(os.fsdecode(file)) for file in reply.loaded})
        ended_badly = code is None or code < 0 or (code and _TARGET_ENDED.search(join_output(completed)))
        if ended_badly and not reading.outcome.fails:  # after the answer, and the tool could not sum up
            return completed, ended_early(completed, kernel.host.timeout)
        return completed, replace(reading, output=join_output(completed))

    def _run(
        self, kernel: Kernel, command: list[str], tap: Callable[[bytes], None] | None = None
    ) -> Completed:
        def begin() -> Child:
            keywords = (*kernel.dialect.keywords, b" SUMMARY: ", b"========= Error: ")
            child = start([*self.argv, *command], kernel.host, keywords)
            child.tap = tap
            return child

        try:
            return run_to_end(begin, kernel.host.timeout)
        except OSError as error:
            raise SetupError(
                f"the wrapper {self.words[0]} can't be started ({error.strerror}); mend its #! line"
            ) from None

    def _finding(self, completed: Completed, reading: Reading, *, is_content: bool) -> str | None:
        code = completed.returncode
        if reading.outcome is Outcome.OOM:
            return None  # memcheck counts the failed allocation as an error, but the case deserves its retry
        summary, first = _SUMMARY.search(reading.output), _FIRST_FINDING.search(reading.output)
        if found := (first and first[1]) or (summary and summary[0]):
            return found[:300]
        if code is None or code < 0 or _TARGET_ENDED.search(reading.output):
            return None
        if (failed := _TOOL_FAILED.search(reading.output)) and is_content:
            return failed[1][:300]  # such as a GPU that it does not support: the pass was not sanitized
        if code and (code == self.finding_code or is_content):
            return f"{self.words[0]} reported a finding (exit code {code})"
        return None
