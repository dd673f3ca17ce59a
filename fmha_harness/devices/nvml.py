"""Finds this machine's GPUs through NVML, without starting CUDA."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pynvml

from fmha_harness.devices.catalogue import detected_gpu
from fmha_harness.devices.device import CPU, Device
from fmha_harness.devices.visibility import Board, visible


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Device, ...] = ()
    """The visible ones, in CUDA's numbering."""
    note: str = ""
    """Why GPUs are missing from the list."""

    @property
    def device(self) -> Device:
        return self.gpus[0] if self.gpus else CPU

    def gpus_like(self, device: Device) -> tuple[Device, ...]:
        return tuple(gpu for gpu in self.gpus if str(gpu) == str(device))

    def models(self) -> dict[str, Device]:
        """The first GPU of each model, under a name that suits a test's id and `-k`."""
        models: dict[str, Device] = {}
        for gpu in self.gpus:
            label = "_".join(re.findall(r"[A-Za-z0-9]+", re.sub("NVIDIA|GeForce|Tesla", "", gpu.name)))
            if not label or str(models.get(label, gpu)) != str(gpu):
                label = f"{label}_{gpu.arch}".lstrip("_")  # unreleased models all have one name
            models.setdefault(label, gpu)
        return dict(sorted(models.items()))  # like machines agree, whatever their slots

    def to_wire(self) -> dict[str, Any]:
        """Plain data, for xdist's workers."""
        return {"gpus": [asdict(gpu) for gpu in self.gpus], "note": self.note}

    @classmethod
    def from_wire(cls, data: dict[str, Any]) -> Machine:
        return cls(tuple(Device(**gpu) for gpu in data["gpus"]), data["note"])


def detect() -> Machine:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        no_driver = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        return Machine(note="no NVIDIA driver" if no_driver else f"NVML failed: {error}")
    try:
        boards, notes = _boards()
    except pynvml.NVMLError as error:
        return Machine(note=f"NVML failed: {error}")
    finally:
        _optional(pynvml.nvmlShutdown)
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (ordered := in_cuda_order(boards)) is None:
        notes.append(
            "CUDA's order of these GPUs is not known; set CUDA_DEVICE_ORDER=PCI_BUS_ID, or give UUIDs"
        )
    gpus = [gpu for gpu in visible(ordered or boards, setting) if gpu.is_gpu]
    if not gpus and not notes:
        notes.append(
            f"CUDA_VISIBLE_DEVICES={setting!r} hides every GPU" if boards else "the driver has no GPU"
        )
    return Machine(tuple(gpus), "; ".join(notes))


def _boards() -> tuple[list[Board], list[str]]:
    boards, notes = [], []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
            gpu = _device(handle, major * 10 + minor)
            boards.append(Board(gpu, _instances(handle, gpu.compute_cap)))
        except pynvml.NVMLError as error:
            notes.append(f"GPU {index} is unusable: {error}")
            boards.append(Board(Device(f"GPU {index}")))  # keeps the others' indices
    return boards, notes


def _device(handle: Any, compute_cap: int) -> Device:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    total = memory.total if memory is not None else 0
    return detected_gpu(
        pynvml.nvmlDeviceGetName(handle), compute_cap, total or None, pynvml.nvmlDeviceGetUUID(handle)
    )


def _instances(parent: Any, compute_cap: int) -> dict[str, Device]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, parent)
    if mode is None or not mode[0]:
        return {}
    instances = {}
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(parent)):
        handle = _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot)
        if handle is not None:  # slots can be empty
            gpu_instance = _optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)
            compute_instance = _optional(pynvml.nvmlDeviceGetComputeInstanceId, handle)
            place = f"{slot if gpu_instance is None else gpu_instance}/{compute_instance or 0}"
            instances[place] = _device(handle, compute_cap)
    return instances


def _optional(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None


# In a process of its own: one that has started CUDA can't fork, and holds memory on the GPUs.
_LIST_UUIDS = """
import ctypes, sys, uuid
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    sys.exit()  # nothing can be launched on a GPU, in any order
count, device, found = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)))
for ordinal in range(count.value):
    assert not (cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(found, device))
    print(f"GPU-{uuid.UUID(bytes=found.raw)}")
"""


def in_cuda_order(boards: Sequence[Board]) -> list[Board] | None:
    """None if the driver can't say. GPUs of one model keep the order of the bus."""
    if (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({str(board.device) for board in boards}) < 2
    ):
        return list(boards)
    unhidden = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        command = [sys.executable, "-I", "-S", "-c", _LIST_UUIDS]
        uuids = subprocess.check_output(
            command, env=unhidden, stderr=subprocess.DEVNULL, text=True, timeout=60
        )
    except subprocess.SubprocessError:
        return None
    ranks: dict[str | None, int] = {uuid: rank for rank, uuid in enumerate(uuids.split())}
    return sorted(boards, key=lambda board: ranks.get(board.device.uuid, len(ranks)))
