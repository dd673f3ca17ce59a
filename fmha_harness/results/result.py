"""The result of one case: a `case` line of the report."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from fmha_harness.results.diagnosis import Diagnosis, is_diagnosis
from fmha_harness.results.outcome import Outcome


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
    metrics: dict[str, float] = field(default_factory=dict)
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

    @classmethod
    def from_file(cls, line: dict[str, Any]) -> Result:
        """As `from_json`, for a line that we can't trust. Raises ValueError."""
        for name, accepts in _SHAPES.items():
            if name in line and not accepts(line[name]):
                raise ValueError(f"{name} can't be {reprlib.repr(line[name])}")
            if name not in line and name in _REQUIRED:
                raise ValueError(f"the case has no {name}")
        return cls.from_json(line)


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in types


def _all(container: type, accepts: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is container and all(map(accepts, _items(value)))


def _items(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value


def _is_step(value: Any) -> bool:
    return _all(dict, _is(str))(value) and value.keys() >= {"rule", "effect", "reason"}


_REQUIRED = ("id", "outcome", "argv", "kernel", "device", "rules")
_SHAPES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("id", "kernel", "device", "message", "output"), _is(str)),
    **dict.fromkeys(
        ("rules_device", "device_uuid", "test", "launch_key", "host", "path", "hint"), _is(str, NoneType)
    ),
    **dict.fromkeys(("reused", "resumed", "executed", "bundled"), _is(bool)),
    **dict.fromkeys(("argv", "warnings", "allows", "needed"), _all(list, _is(str))),
    "outcome": list(Outcome).__contains__,
    "rules": _all(list, _is_step),
    "metrics": _all(dict, _is(int, float)),
    "seconds": _is(int, float),
    "diagnosis": lambda value: value is None or is_diagnosis(value),
    "attempts": _is(int),
    "exit_code": _is(int, NoneType),
}
