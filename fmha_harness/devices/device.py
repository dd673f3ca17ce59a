"""What a rule knows about a device."""

import os
from dataclasses import dataclass
from functools import cached_property

GIB = 1 << 30
HOST_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
"""In bytes. A GPU for which the driver gives no figure shares it."""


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
    """The types that it computes in. Empty where they are not known."""
    uuid: str | None = None
    """Only a detected GPU has one."""
    family: str = ""
    """Of an accelerator that is not NVIDIA's, such as `tpu`. Its `compute_cap` is 0."""
    preferred: str = "fp16"
    """The precision that it is built for."""
    simulated: bool = False
    """Whether the simulator stands in for it, on the CPU."""

    @cached_property
    def is_gpu(self) -> bool:
        """Whether it is one of NVIDIA's."""
        return self.compute_cap > 0

    @cached_property
    def is_cpu(self) -> bool:
        return not (self.compute_cap or self.family)

    @cached_property
    def arch(self) -> str:
        return f"sm{self.compute_cap}" if self.is_gpu else self.family or "cpu"

    def __str__(self) -> str:
        name = self.name if self.name == self.arch else f"{self.name} ({self.arch})"
        return f"simulated {name}" if self.simulated else name


CPU = Device("cpu", precisions=frozenset({"fp32", "fp16", "bf16", "int8", "int4"}))
