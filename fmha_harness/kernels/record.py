"""The record of one launch, which every case with the same command shares."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fmha_harness.kernels.binaries.dialect import Reading
from fmha_harness.results.outcome import Outcome


@dataclass(frozen=True, kw_only=True)
class Launch:
    reading: Reading
    device: str
    device_uuid: str | None = None
    host: str | None = None
    seconds: float = 0.0
    attempts: int = 1
    key: str | None = None
    """A digest of the kernel's content, the device's model and the command."""
    reused: bool = False
    resumed: bool = False

    def to_wire(self) -> dict[str, Any]:
        return {**vars(self), "reading": {**vars(self.reading), "outcome": self.reading.outcome.value}}

    @classmethod
    def from_wire(cls, data: dict[str, Any]) -> Launch:
        reading = Reading(**{**data["reading"], "outcome": Outcome(data["reading"]["outcome"])})
        return cls(**{**data, "reading": reading})
