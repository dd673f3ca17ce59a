"""The errors that users see as a message, never as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class HarnessError(Exception):
    """Wrong usage or set-up. The message names the cause and the fix."""


class SetupError(HarnessError):
    """Nothing can be launched until the user mends something: the run stops."""


class CaseError(HarnessError, ValueError):
    """A case, or a flag of one, that has no meaning."""


def suggest(word: object, names: Iterable[str]) -> str:
    """The fix for a misspelt name: the nearest valid one, or else all of them."""
    by_lower = {name.lower(): name for name in names}
    nearest = get_close_matches(str(word)[:80].lower(), by_lower, n=1)
    if nearest:
        return f"did you mean {by_lower[nearest[0]]!r}?"
    return f"choose from {', '.join(by_lower.values())}"
