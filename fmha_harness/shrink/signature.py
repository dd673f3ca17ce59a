"""When two failures count as the same."""

import re

from fmha_harness.results.outcome import Outcome

_NUMBERS = re.compile(r"0x[0-9a-fA-F]+|\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_SAME_FAULT = {"bias": "value"}
"""A bias in a large case shows as a wrong value in another."""


def signature(outcome: Outcome, message: str, fault: str | None) -> tuple[Outcome, str]:
    """The outcome, with the oracle's kind of fault or else the message without its numbers."""
    if fault:
        return outcome, _SAME_FAULT.get(fault, fault)
    if outcome in (Outcome.MISMATCH, Outcome.TIMEOUT, Outcome.OOM):
        return outcome, ""
    if message.startswith("exit code") or ": exit code" in message:
        return outcome, message
    return outcome, _NUMBERS.sub("", message)
