"""When two failures count as the same."""

import re

from fmha_harness.results.outcome import Outcome

_FAULT = re.compile(r"^Fault\.+: (\w+) in probe", re.MULTILINE)
_NUMBERS = re.compile(r"0x[0-9a-fA-F]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_SAME_FAULT = {"bias": "value"}
"""A bias in a large case shows as a wrong value in another."""


def signature(outcome: Outcome, message: str, output: str) -> tuple[Outcome, str]:
    """The outcome, with the oracle's kind of fault or else the message without its numbers."""
    if outcome is Outcome.MISMATCH:
        kind = next(reversed(_FAULT.findall(output)), "")
        return outcome, _SAME_FAULT.get(kind, kind)
    if outcome in (Outcome.TIMEOUT, Outcome.OOM):
        return outcome, ""
    if message.startswith("exit code") or ": exit code" in message:
        return outcome, message
    return outcome, _NUMBERS.sub("", message)
