"""The result of one case: a `case` line of the report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from fmha_harness.outcome import Outcome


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
    executed: bool = False
    """Whether the kernel under test was launched."""
    bundled: bool = False
    device_uuid: str | None = None
    test: str | None = None
    message: str = ""
    output: str = ""
    """What the kernel printed, unless it passed."""
    exit_code: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def stopped_by(self) -> dict[str, str] | None:
        """The step that kept the case from the kernel under test."""
        effect = {Outcome.SKIPPED: "skip", Outcome.MOCKED: "mock"}.get(self.outcome)
        return next((step for step in reversed(self.rules) if step["effect"] == effect), None)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "outcome": self.outcome.value}

    @classmethod
    def from_json(cls, line: dict[str, Any]) -> Result:
        known = {name: value for name, value in line.items() if name in cls.__dataclass_fields__}
        known["outcome"] = Outcome(line["outcome"])
        return cls(**known)
