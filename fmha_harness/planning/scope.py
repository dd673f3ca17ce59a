"""What is to be planned."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fmha_harness.devices.accelerators import ACCELERATORS
from fmha_harness.devices.catalogue import ARCHITECTURES, device_with_cap, find_device, is_architecture
from fmha_harness.devices.device import Device
from fmha_harness.devices.nvml import detect
from fmha_harness.errors import HarnessError, SetupError, suggest
from fmha_harness.kernels.kernel import BUILD_GATES


@dataclass(frozen=True, kw_only=True)
class Scope:
    root: Path
    gpus: Mapping[str, Device]
    """By the label that the output uses."""
    gates: frozenset[str]
    paths: Sequence[str] = ()
    """Files, folders and node ids, from `root`. By default pytest's `testpaths`."""
    marks: str = ""
    kernel: str | None = None
    waivers: Path | None = None
    cwd: Path = field(default_factory=Path.cwd)
    """What `kernel` is relative to."""


def read_gpus(lists: Iterable[str]) -> dict[str, Device]:
    """Names joined by commas. `all` is NVIDIA's architectures, `accelerators` the rest, `local` ours."""
    gpus: dict[str, Device] = {}
    for name in (name.strip() for text in lists for name in text.split(",")):
        if name.lower() == "all":
            gpus |= {f"sm{cap}": device_with_cap(cap) for cap in ARCHITECTURES}
        elif name.lower() == "accelerators":
            gpus |= {device.name: device for device in ACCELERATORS}
        elif name.lower() == "local":
            if not (machine := detect()).gpus:
                raise SetupError(
                    f"this machine has no GPU ({machine.note}); name some, as in --gpu sm80,H100"
                )
            gpus |= machine.models()
        else:
            device = find_device(name)
            gpus[device.arch if is_architecture(name) else device.name] = device
    return gpus


def read_gates(text: str) -> frozenset[str]:
    """Takes `all`, `none`, or names joined by commas."""
    gates = set(re.findall(r"[^\s,]+", text.upper())) - {"NONE"}
    if unknown := sorted(gates - {*BUILD_GATES, "ALL"}):
        raise HarnessError(f"unknown build gate {unknown[0][:80]!r}; {suggest(unknown[0], BUILD_GATES)}")
    return frozenset(BUILD_GATES if "ALL" in gates else gates)
