"""A dialect renders a case as one kind of binary's flags, and reads that binary's output."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from fmha_harness.cases.args import Case
from fmha_harness.kernels.processes.process import Completed
from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.triton import Configuration, FileCoverage

ZEROS_MAY_PASS = "the binary's check may pass zeros on the case's own data"


@dataclass(frozen=True)
class Reading:
    """What one launch came to, before any expected failure is applied."""

    outcome: Outcome
    message: str = ""
    output: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    device: str | None = None
    """What the kernel says that it ran on."""
    exit_code: int | None = None
    diagnosis: Diagnosis | None = None
    path: str | None = None
    allows: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)
    hint: str | None = None
    torch_attention: str | None = None
    """The attention operator of torch's that the kernel called, unless it is an adapter for that."""
    fault: str | None = None
    """The oracle's kind of fault."""
    probe: str | None = None
    """The probe that showed it."""
    line: str | None = None
    """Where the kernel raised, or made a stray access: `file.py:41`."""
    hostile: bool = False
    """Whether that probe's values are far from any that a model has."""
    assumptions: list[str] = field(default_factory=list)
    """What the hint proposes, as values of `-x-assume`."""
    limit: str | None = None
    """The kernel's own check of its arguments that refused this case, or its strided views."""
    intermittent: bool = False
    """Whether the same launch has also passed, and no earlier calls make it fail reliably."""
    after: list[str] = field(default_factory=list)
    """The earlier cases without which this failure does not happen, each as its flags."""
    is_second: bool = False
    """Whether this failure is of the case's second launch, which had decisive data."""
    autotune: dict[str, Configuration] = field(default_factory=dict)
    """What became of each configuration that Triton's autotuners offered."""
    coverage: dict[str, FileCoverage] = field(default_factory=dict)
    """On the simulated GPU, the lines of the Triton kernels, by file."""


class BlindSpot(NamedTuple):
    """Why a binary's pass of a case, on the case's own data, would verify nothing."""

    reason: str
    decisive: Case | None = None
    """The same case with data under which a pass counts, if the binary's flags can give it those."""


class Dialect(Protocol):
    keywords: tuple[bytes, ...]
    """Mark the lines that `read` needs, so that they survive a flood of output."""

    def flags(self, case: Case) -> list[str]: ...

    def read(self, completed: Completed) -> Reading:
        """Judges a process that ended in time."""

    def blind_spot(self, case: Case) -> BlindSpot | None:
        """None if the binary's check would fail zeros in the case's longest rows."""
