"""What the oracle says about a kernel."""

from dataclasses import dataclass, field


class Fault(Exception):
    """The kernel broke the contract.

    `kind` is one word: value, nan, bias, lse, guard, input, repeat, return, dropout, promise, or a
    gradient's name in lower case.
    """

    def __init__(self, kind: str, message: str, details: list[str] | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.details = details or []


@dataclass
class Evidence:
    """What was compared, over all probes so far."""

    probes: list[str] = field(default_factory=list)
    tested: int = 0
    failed: int = 0
    infs: int = 0
    margin: float = 0.0
    """The worst error over its bound."""
    rows_checked: int = 0
    rows: int = 0
    gradients: list[str] = field(default_factory=list)
    dropped: tuple[int, int] | None = None
    """How many weights dropout removed, and of how many."""
    decisive: bool = False
    """Whether an output of zeros would have failed."""
    has_values: bool = False
    """Some row has a right answer other than zeros."""
    all_zero: bool = True
    """Whether zeros were the right answer throughout."""
    each_key_counted: bool = False
    """Whether the noise was enough to show one wrong key."""
    recipe_error: float | None = None
