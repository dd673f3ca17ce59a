"""What a rule can say about a case, besides changing it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from functools import lru_cache

from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.device import Device
from fmha_harness.errors import HarnessError, suggest
from fmha_harness.results.outcome import Outcome

_EXPECTABLE = [outcome.value for outcome in Outcome if outcome.fails and outcome is not Outcome.XPASSED]


@dataclass(frozen=True)
class Verdict:
    reason: str

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise HarnessError(f"{type(self).__name__} needs a reason, as text; got {self.reason!r}")


@dataclass(frozen=True)
class Skip(Verdict):
    """Do not launch the case."""


@dataclass(frozen=True)
class Warn(Verdict):
    """Go on with the case, and show the reason once in the run's summary."""


@dataclass(frozen=True)
class IfSupported(Verdict):
    """Launch the case. If the kernel refuses it as unsupported, that is a skip and not a failure."""


@dataclass(frozen=True)
class XFail(Verdict):
    """Launch the case; it must fail in this way.

    `match` is a regular expression, searched for in the kernel's output. With no `outcome`, the
    failure must be a mismatch, or any failure but `sanitizer` whose output has `match`. With
    `strict=False` it may also pass, for a fault that depends on the values drawn.
    """

    outcome: str | None = None
    match: str | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outcome is not None and self.outcome not in _EXPECTABLE:
            raise HarnessError(
                f"XFail can't expect {str(self.outcome)!r}; {suggest(self.outcome, _EXPECTABLE)}"
            )
        if self.match is not None:
            try:
                re.compile(self.match)
            except re.error as error:
                raise HarnessError(
                    f"XFail's match {self.match!r} is not a regular expression: {error}"
                ) from None

    @property
    def expectation(self) -> str:
        outcome = self.outcome or (Outcome.MISMATCH if self.match is None else "a failure")
        return str(outcome) if self.match is None else f"{outcome} matching {self.match!r}"

    def accepts(self, outcome: Outcome, output: str) -> bool:
        if self.match is None:
            return outcome == (self.outcome or Outcome.MISMATCH)
        is_any_failure = outcome.fails and outcome is not Outcome.SANITIZER
        expected = is_any_failure if self.outcome is None else outcome == self.outcome
        return expected and re.search(self.match, output) is not None


@dataclass(frozen=True)
class Mock(Verdict):
    """Show the later rules another `device`, launch a stand-in `kernel`, or with neither launch nothing."""

    device: Device | str | int | None = None
    kernel: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device is not None:
            find_device(self.device)
        if self.kernel is not None and not isinstance(self.kernel, str | os.PathLike):
            raise HarnessError("Mock's kernel must be a name: a path, an adapter or 'file.py:function'")


def first_skip(*limits: tuple[object, str]) -> Skip | None:
    """A table of limits as one verdict: each row is a condition and the reason to skip when it holds."""
    for exceeded, reason in limits:
        if exceeded:
            return _skip(reason) if type(reason) is str else Skip(reason)
    return None


_skip = lru_cache(maxsize=1024)(Skip)
"""A plan hears the same few reasons a hundred thousand times."""
