"""What the stand-ins for torch and for Triton share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage

from fmha_harness.simulator.allocations import KnownTensors
from fmha_harness.simulator.coverage import Coverage
from fmha_harness.simulator.model import Model


@dataclass
class State:
    model: Model
    is_cuda: bool = False
    """Whether the code that now runs takes its tensors to be on the GPU. If not, the model's limits don't
    bind."""
    on_host: WeakSet[UntypedStorage] = field(default_factory=WeakSet)
    """All tensors are in the CPU's memory. These are the ones that the kernel knows to be there."""
    known: KnownTensors = field(default_factory=KnownTensors)
    coverage: Coverage = field(default_factory=Coverage)
    warnings: dict[str, None] = field(default_factory=dict)

    def note_launch(self, kernel: str, arguments: Sequence[tuple[str, Any]]) -> None:
        tensors = [(name, value) for name, value in arguments if isinstance(value, Tensor)]
        if self.is_cuda and (names := [name for name, t in tensors if t.untyped_storage() in self.on_host]):
            self.warnings[
                f"gives {kernel} a CPU tensor as `{names[0]}`, which Triton refuses on a real GPU"
            ] = None
