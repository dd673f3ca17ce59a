"""Show this machine's GPUs, and the devices that --mock-gpu knows."""

import argparse

from fmha_harness.devices.accelerators import ACCELERATORS
from fmha_harness.devices.catalogue import CATALOGUE
from fmha_harness.devices.device import CPU, GIB, Device
from fmha_harness.devices.nvml import detect
from fmha_harness.results.text import table


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def execute(args: argparse.Namespace) -> int:
    machine = detect()
    print(f"This machine: {len(machine.gpus)} visible GPUs" + (f" ({machine.note})" if machine.note else ""))
    if machine.gpus:
        rows = [(gpu.name, gpu.arch, _memory(gpu), gpu.uuid) for gpu in machine.gpus]
        print(*table(["name", "arch", "memory", "UUID"], rows), sep="\n")
    print("\nFor --mock-gpu:")
    known = [
        (
            gpu.name,
            gpu.arch,
            _memory(gpu),
            f"{gpu.shared_memory >> 10} KiB" if gpu.shared_memory else "",
            gpu.preferred,
            " ".join(sorted(gpu.precisions)),
        )
        for gpu in (*CATALOGUE, *ACCELERATORS, CPU)
    ]
    print(*table(["name", "arch", "memory", "shared memory", "preferred", "precisions"], known), sep="\n")
    return 0


def _memory(device: Device) -> str:
    return "unknown" if device.memory is None else f"{device.memory / GIB:.0f} GiB"
