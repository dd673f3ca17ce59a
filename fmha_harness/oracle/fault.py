"""What the oracle says about a kernel."""

from dataclasses import dataclass, field

IGNORED_DLSE = "ignored_dlse"


class Fault(Exception):
    """The kernel broke the contract.

    `kind` is one word: value, nan, bias, lse, guard, input, cache, access, tampering, repeat, return,
    overwritten, dropout, promise, ignored_dlse, or a gradient's name in lower case.
    """

    def __init__(
        self, kind: str, message: str, details: list[str] | None = None, line: str | None = None
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.details = details or []
        self.line = line
        """The kernel's, as `file.py:41`."""

    @property
    def is_about_memory(self) -> bool:
        """Whether it accessed memory that is not its own, raced, or changed an input or the harness."""
        return self.kind in ("guard", "input", "access", "tampering")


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
    """Held to the float64 bound, or passed by the screen."""
    gradient_rows: int | None = None
    """In a backward case, those whose gradients were checked."""
    rows: int = 0
    gradients: list[str] = field(default_factory=list)
    dropped: tuple[int, int] | None = None
    """How many weights dropout removed, and of how many."""
    verified: dict[int | str, bool] = field(default_factory=dict)
    """For each group of sequences, and each gradient, with a right answer other than zeros: whether zeros
    would have failed some probe."""
    each_key_counted: bool = False
    """Whether the noise was enough to show one wrong key."""
    recipe_error: float | None = None

    def note_part(self, part: int | str, *, has_values: bool, decisive: bool) -> None:
        if has_values:
            self.verified[part] = decisive or self.verified.get(part, False)

    @property
    def whole_rows(self) -> int:
        """Those in which all that was asked for has been compared."""
        return self.rows_checked if self.gradient_rows is None else min(self.rows_checked, self.gradient_rows)

    @property
    def is_decisive(self) -> bool:
        return all(self.verified.values())
