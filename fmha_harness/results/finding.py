"""One distinct fault of a kernel: a `finding` line of the report."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from fmha_harness.results.result import Result


class Severity(str, Enum):
    """From the worst. Each fails the run."""

    WRONG = "wrong"
    MEMORY = "memory"
    FRAGILE = "fragile"
    UNGUARDED = "unguarded"
    CONVENTION = "convention"

    def __str__(self) -> str:
        return self.value

    @property
    def rank(self) -> int:
        return list(Severity).index(self)


@dataclass(frozen=True, kw_only=True)
class Finding:
    severity: Severity
    title: str
    condition: str
    """What all its failures have in common."""
    count: int
    """Of the run's cases that fail so."""
    case: Result
    """The smallest."""
    evidence: str = ""
    """The launches behind the condition."""
    cause: str | None = None
    line: str | None = None
    """The kernel's, as `file.py:41`."""
    declaration: str | None = None
    """What would settle it, if the kernel is meant to be so: `@kernel(...)`."""
    members: list[str] = field(default_factory=list)
    """The ids of its cases."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "severity": self.severity.value, "case": self.case.to_json()}
