"""CUDA's order of the GPUs. NVML's is the bus's, but CUDA puts the fastest first unless told otherwise."""

import os
import subprocess
import sys
from collections.abc import Sequence

from fmha_harness.devices.visibility import Board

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
