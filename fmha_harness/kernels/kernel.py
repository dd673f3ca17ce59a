"""A kernel under test: what rules can learn of it, and what the runner can ask of it."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fmha_harness.cases.args import Case
from fmha_harness.contract.claims import Claims
from fmha_harness.devices.device import CPU, Device
from fmha_harness.devices.nvml import Machine
from fmha_harness.filters.rule import Rule
from fmha_harness.kernels.binaries.dialect import Dialect, Reading
from fmha_harness.kernels.binaries.fmha_dialect import FmhaDialect
from fmha_harness.kernels.processes.reaper import Reaper
from fmha_harness.kernels.stock.table import KernelTable, read_table

BUILD_GATES = (
    "ENABLE_SM89_QMMA",
    "ENABLE_SM90",
    "SM90_USE_HMMA",
    "SM90_USE_IMMA",
    "ENABLE_HMMA_FP32",
    "ENABLE_SM100",
    "ENABLE_SM120",
)
"""The environment variables that say what a build of NVIDIA's binary holds beyond its table."""


def open_gates() -> frozenset[str]:
    return frozenset(gate for gate in BUILD_GATES if gate in os.environ)


@dataclass(frozen=True)
class Host:
    """What the kernels of one run share."""

    machine: Machine
    timeout: float
    gates: frozenset[str]
    """The build gates that are set."""
    variables: Mapping[str, str]
    """What launches get on top of our own environment."""
    reaper: Reaper = field(default_factory=Reaper)
    table: KernelTable = field(default_factory=read_table)
    """The kernels that NVIDIA's binary must have."""

    def on(self, gpu: Device) -> Host:
        """This host, with its launches pinned to one of its GPUs."""
        gpus = (gpu, *(other for other in self.machine.gpus if other != gpu))
        # CUDA may number GPUs otherwise than NVML does. The UUID names the one whose rules we applied.
        variables = {**self.variables, "CUDA_VISIBLE_DEVICES": gpu.uuid or ""}
        return replace(self, machine=replace(self.machine, gpus=gpus), variables=variables)


class Kernel(ABC):
    kind: str
    """`binary`, `python` or `library`."""
    bundled = False
    """Whether this is the kernel that ships with the harness."""
    nvidia = False
    """Whether NVIDIA's limits bind it: true of any binary with NVIDIA's flags but the bundled one."""
    can_use_gpu = True
    simulated: Device | None = None
    """The GPU that it runs on, if that is simulated."""
    dialect: Dialect = FmhaDialect()
    """What the program of `command` speaks."""
    claims: Claims | None = None
    """What a kernel that our oracle checks says of itself."""
    versions: Mapping[str, str] = {}
    """Of the libraries that such a kernel loaded, such as `torch`; and under `cpu`, the instruction set."""
    declarations: Sequence[Rule] = ()
    """Rules that follow from what the kernel says of itself. `--disable-rules` leaves these on."""

    def __init__(self, name: str, aliases: Sequence[str], host: Host, *, dry_run: bool) -> None:
        self.name = name
        self.names = (name, *aliases)
        """What the glob of `@rule(kernels=...)` is tried on."""
        self.host = host
        self.dry_run = dry_run

    def __str__(self) -> str:
        return self.name

    def gate(self, name: str) -> bool:
        """Whether a build gate is open. Gates bind NVIDIA's binary; for other kernels all are open."""
        return name in self.host.gates or not self.nvidia

    def holds(self, case: Case, compute_cap: int) -> bool:
        """Whether this is NVIDIA's binary, and its table lists the kernel that the case selects."""
        return self.nvidia and compute_cap in self.host.table.selection(case).rows

    def version(self, library: str) -> tuple[int, ...]:
        """Such as (2, 13, 0), for comparing. Empty for a library that the kernel did not load."""
        return tuple(map(int, re.findall(r"\d+", self.versions.get(library, ""))[:3]))

    def hardware(self, case: Case) -> Device:
        """What would really run the case."""
        return self.host.machine.device if self.can_use_gpu and not case.force_cpu else CPU

    def describe(self) -> str:
        return self.name + (" (the bundled kernel, not yours; see --fmha-kernel)" if self.bundled else "")

    def warnings(self) -> list[str]:
        if self.bundled and self.host.machine.gpus and not self.can_use_gpu:
            return [
                f"a GPU is present, but {self.name} was built without nvcc and ran on the CPU; "
                "put nvcc on PATH and run `fmha-harness build`"
            ]
        return []

    def sources(self) -> list[Path]:
        """The files that the kernel has used so far. Without any, no launch of it is reused or resumed."""
        return []

    def move_to(self, gpu: Device) -> None:
        """Sends later launches to another GPU. A warm worker is bound to the old one, so it ends."""
        if gpu != self.host.machine.device:
            self.close()
            self.host = self.host.on(gpu)

    @abstractmethod
    def command(self, case: Case) -> list[str]:
        """The reproducer, executable first."""

    @abstractmethod
    def launch(self, case: Case) -> Reading: ...

    def verify(self, case: Case, launch: Callable[[Case], Reading]) -> Reading:
        """Makes every launch that the case's verdict needs. `launch` is this kernel's own, or a wrapper's."""
        return launch(case)

    def own_limit(self, case: Case) -> str | None:
        """The check in the kernel's own code that would refuse the case, if that can be told beforehand."""
        return None

    def why_absent(self, case: Case, compute_cap: int, launch: Callable[[Case], Reading]) -> str | None:
        """Why this build may refuse a case that its table lists. It may take launches to find out."""
        return None

    def close(self) -> None:  # noqa: B027 - most kernels hold nothing open
        """Ends any process that outlives a launch."""
