"""What a rule knows about a device."""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Device:
    name: str
    compute_cap: int = 0
    """80 for 8.0, and 0 on a CPU."""
    memory: int | None = None
    """In bytes. None where the driver gives no figure, as with unified memory."""
    shared_memory: int | None = None
    """The most that one block can opt in to, in bytes."""
    precisions: frozenset[str] = frozenset()
    """The tensor cores' types. Empty where they are not known."""
    uuid: str | None = None
    """Only a detected GPU has one."""

    @property
    def is_gpu(self) -> bool:
        return self.compute_cap > 0

    @property
    def arch(self) -> str:
        return f"sm{self.compute_cap}" if self.is_gpu else "cpu"

    def __str__(self) -> str:
        return self.name if self.name == self.arch else f"{self.name} ({self.arch})"


CPU = Device("cpu")
