"""The result of one case: a `case` line of the report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import msgspec

from fmha_harness.results.diagnosis import Diagnosis
from fmha_harness.results.outcome import Outcome
from fmha_harness.results.triton import Configuration, FileCoverage

_UNCOLLECTED = "can't be collected:"


def simulated_model(device: str) -> str | None:
    """Of a report's `device`: `L4` for `simulated L4 (sm89)`, and None for real hardware."""
    return device.removeprefix("simulated ").partition(" (")[0] if device.startswith("simulated ") else None


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str
    outcome: Outcome
    argv: list[str]
    kernel: str
    device: str
    rules: list[dict[str, str]]
    """`rule`, `effect` and `reason` of each rule that had an opinion."""
    seconds: float = 0.0
    rules_device: str | None = None
    reused: bool = False
    resumed: bool = False
    """Whether the reused launch was made by an earlier run."""
    executed: bool = False
    """Whether the outcome comes from a launch of the kernel under test, reused or not."""
    launch_key: str | None = None
    attempts: int = 0
    host: str | None = None
    bundled: bool = False
    device_uuid: str | None = None
    test: str | None = None
    message: str = ""
    output: str = ""
    """What the kernel printed, unless it passed."""
    exit_code: int | None = None
    metrics: dict[str, int | float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    path: str | None = None
    """Names the dispatch path that the kernel took. Cases that took the same one share it."""
    allows: list[str] = field(default_factory=list)
    """The allowances under which the case was judged."""
    needed: list[str] = field(default_factory=list)
    """Those without which it would have failed."""
    hint: str | None = None
    """A declaration or a convention under which this failure would pass. Failures with one cause share it."""
    fault: str | None = None
    """The oracle's kind of fault, such as `nan` or `guard`."""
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
    torch_attention: str | None = None
    """The attention operator of torch's that the kernel called, unless it is an adapter for that."""
    build: str | None = None
    """A digest of the kernel's files, equal on all machines that hold the same build."""
    autotune: dict[str, Configuration] = field(default_factory=dict)
    """What became of each configuration that Triton's autotuners offered."""
    coverage: dict[str, FileCoverage] = field(default_factory=dict)
    """On the simulated GPU, the lines of the Triton kernels, by file."""

    @property
    def stopped_by(self) -> dict[str, str] | None:
        """The step that kept the case from the kernel under test."""
        effect = {Outcome.SKIPPED: "skip", Outcome.MOCKED: "mock"}.get(self.outcome)
        return next((step for step in reversed(self.rules) if step["effect"] == effect), None)

    @property
    def had_nothing_to_compare(self) -> bool:
        """Whether it is unverified only because the kernel leaves all its rows undefined."""
        return self.outcome is Outcome.UNVERIFIED and self.metrics.get("rows_checked") == 0

    @property
    def uncollected(self) -> bool:
        """Whether this stands for a test file that failed before its cases were known."""
        return self.outcome is Outcome.ERROR and self.message.startswith(f"{self.test} {_UNCOLLECTED}")

    @classmethod
    def of_uncollected(cls, test_file: str, traceback: str, kernel: str) -> Result:
        lines = traceback.strip().splitlines()
        causes = [line[1:].strip() for line in lines if line.startswith("E ")] or lines
        return cls(
            id=test_file,
            test=test_file,
            outcome=Outcome.ERROR,
            message=f"{test_file} {_UNCOLLECTED} {''.join(causes[-1:])}",
            output=traceback,
            kernel=kernel,
            argv=[],
            device="none",
            rules=[],
        )

    @property
    def cause(self) -> str | None:
        """The name that its diagnosis gives. `mask` says only that some mask is wrong, and is left out."""
        cause = self.diagnosis["cause"] if self.diagnosis else None
        return None if cause == "mask" else cause

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "outcome": self.outcome.value}

    @classmethod
    def from_json(cls, line: dict[str, Any]) -> Result:
        known = {name: value for name, value in line.items() if name in cls.__dataclass_fields__}
        known["outcome"] = Outcome(line["outcome"])
        return cls(**known)

    @classmethod
    def from_file(cls, line: dict[str, Any]) -> Result:
        """As `from_json`, for a line that we can't trust. Raises ValueError or msgspec's error."""
        result = msgspec.convert(line, cls)
        if not all(step.keys() >= {"rule", "effect", "reason"} for step in result.rules):
            raise ValueError("each of `rules` needs a rule, an effect and a reason")
        return result
