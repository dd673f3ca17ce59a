"""The closed set of ways in which a case can end."""

from enum import Enum


class Outcome(str, Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    MOCKED = "mocked"
    DRY_RUN = "dry_run"
    UNVERIFIED = "unverified"
    MISMATCH = "mismatch"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    UNSUPPORTED = "unsupported"
    NO_VERDICT = "no_verdict"
    XPASSED = "xpassed"
    SANITIZER = "sanitizer"
    ERROR = "error"

    def __str__(self) -> str:
        return self.value

    @property
    def fails(self) -> bool:
        """Whether one such case fails the run."""
        return self not in _BENIGN


_BENIGN = frozenset(
    {Outcome.PASSED, Outcome.SKIPPED, Outcome.XFAILED, Outcome.MOCKED, Outcome.DRY_RUN, Outcome.UNVERIFIED}
)
