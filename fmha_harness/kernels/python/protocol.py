"""What a worker is asked, and what it answers. Each message is one line of JSON."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.triton import Configuration, FileCoverage

ORACLE_FAULTS = (Outcome.MISMATCH, Outcome.SANITIZER)
"""The outcomes of a call that returned, and in which the oracle found a fault."""


class Request(Struct, frozen=True):
    number: int
    """From 1. The worker's first reply, which nobody asked for, has 0."""
    ask: Literal["run", "refusal", "own_limit", "diagnose", "export"]
    flags: list[str]
    watch: bool = False
    hint: bool = True
    folder: bytes = b""
    """Paths are bytes, since they need not be UTF-8."""


class Compiling(Struct, frozen=True, tag=True):
    """Comes before an answer. The timeout's clock stands still while the simulator compiles."""

    is_busy: bool


class Loading(Struct, frozen=True, tag=True):
    """Comes before the description, and starts the clock of the kernel's import anew."""

    imported: bool = False
    """What remains is our own work, such as starting the device."""


class GpuNotes(Struct, frozen=True, tag=True):
    """What was seen of a case's calls, in the kernel's own process."""

    simulated: str | None = None
    """The name of the GPU, if it is simulated."""
    autotune: dict[str, Configuration] = {}
    coverage: dict[str, FileCoverage] = {}
    warnings: list[str] = []


class Description(Struct, frozen=True, tag=True):
    """A kernel that has been loaded."""

    claims: dict[str, Any]
    refuses: bool
    warnings: list[str]
    versions: dict[str, str]
    device: str
    no_device: str | None = None
    is_simulated: bool = False
    has_checks: bool = False
    """Whether its own checks are limits, and its files may hold any."""


class Answer(Struct, frozen=True, tag=True):
    """One case's result, and the same in the binary's form, which is only for people to read."""

    reading: Reading
    stdout: str = ""
    stderr: str = ""
    fault: str | None = None
    """The oracle's kind of fault."""
    spent: bool = False
    """The process can't be trusted with another case."""
    borrowed: str | None = None
    """torch's own attention, if the kernel was seen to call it."""
    profiler_failure: str | None = None
    is_simulated: bool = False
    warnings: list[str] = []

    @property
    def code(self) -> int:
        """That of `fmha-harness run`."""
        return self.reading.exit_code or 0

    @property
    def outcome(self) -> Outcome | None:
        """Set where there was no result to judge."""
        judged = (Outcome.PASSED, *ORACLE_FAULTS)
        return None if self.reading.outcome in judged else self.reading.outcome


class Refusal(Struct, frozen=True, tag=True):
    reason: str | None


class Explanation(Struct, frozen=True, tag=True):
    diagnosis: Diagnosis | None
    spent: bool = False


class Exported(Struct, frozen=True, tag=True):
    pass


class Unusable(Struct, frozen=True, tag=True):
    """A set-up error."""

    message: str
    is_unread: bool = False


Body = Loading | Compiling | Description | Answer | Refusal | Explanation | Exported | Unusable


class Reply(Struct, frozen=True):
    number: int
    body: Body
    loaded: list[bytes] = []
    """The files that the kernel has imported or read since the last reply."""
