"""Applies `CUDA_VISIBLE_DEVICES`, which NVML ignores."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fmha_harness.devices.device import Device


@dataclass
class Board:
    """A physical GPU."""

    device: Device
    instances: dict[str, Device] = field(default_factory=dict)
    """Its MIG instances, by `<GPU instance>/<compute instance>`."""

    @property
    def default(self) -> Device:
        """What a process gets when it names the board: in MIG mode, the first instance."""
        return next(iter(self.instances.values()), self.device)


def visible(boards: Sequence[Board], setting: str | None) -> list[Device]:
    """As in CUDA, the first invalid entry ends the list, and a repeated one empties it."""
    if setting is None:
        return [board.default for board in boards]
    entries = [entry.strip() for entry in setting.split(",")]
    find = _by_uuid if entries[0].startswith(("GPU-", "MIG-")) else _by_index
    devices: list[Device] = []
    for entry in entries:
        matches = find(boards, entry)
        if len(matches) != 1:
            break
        if matches[0] in devices:
            return []
        devices += matches
    return devices


def _by_index(boards: Sequence[Board], entry: str) -> list[Device]:
    digits = re.match(r"\+?([0-9]{1,9})", entry)
    return [boards[int(digits[1])].default] if digits and int(digits[1]) < len(boards) else []


def _by_uuid(boards: Sequence[Board], entry: str) -> list[Device]:
    def named(device: Device, prefix: str) -> bool:
        return (device.uuid or "").startswith(prefix)

    if entry.startswith("GPU-"):
        return [board.default for board in boards if named(board.device, entry)]
    if entry.startswith("MIG-GPU-"):
        parent, _, place = entry.removeprefix("MIG-").partition("/")
        return [b.instances[place] for b in boards if named(b.device, parent) and place in b.instances]
    if entry.startswith("MIG-"):
        return [device for board in boards for device in board.instances.values() if named(device, entry)]
    return []
