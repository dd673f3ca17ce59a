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

    @property
    def meaning(self) -> str:
        """Its row in the manual."""
        return _MEANINGS[self]


_BENIGN = frozenset(
    {Outcome.PASSED, Outcome.SKIPPED, Outcome.XFAILED, Outcome.MOCKED, Outcome.DRY_RUN, Outcome.UNVERIFIED}
)
_MEANINGS = {
    Outcome.PASSED: "Launched and verified",
    Outcome.SKIPPED: "A rule, or the kernel's claims, kept the case from it",
    Outcome.XFAILED: "It failed as a rule said that it would",
    Outcome.MOCKED: "A rule gave it to a stand-in",
    Outcome.DRY_RUN: "Printed, not launched",
    Outcome.UNVERIFIED: "Launched with the checks off, or under a bound that zeros would pass; "
    "or it needs what the simulated GPU lacks",
    Outcome.MISMATCH: "Wrong numbers, shape or type; a broken promise",
    Outcome.CRASH: "A signal, a CUDA error, or an exit without a verdict",
    Outcome.TIMEOUT: "Out of time",
    Outcome.OOM: "Out of memory",
    Outcome.UNSUPPORTED: "The kernel refused what the rules let through, as by `NotImplementedError`",
    Outcome.NO_VERDICT: "Nothing was tested, or the verdict, exit code and counts disagree",
    Outcome.XPASSED: "An `XFail` case passed, so the rule is stale",
    Outcome.SANITIZER: "A stray write, a changed input, a patch to the harness, "
    "or a finding of a wrapper or of the simulated GPU. "
    "Only an `XFail` or waiver that names this outcome excuses it",
    Outcome.ERROR: "A rule, a Python kernel or the oracle raised, or a worker was lost",
}
