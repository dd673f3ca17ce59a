"""What a kernel can ask about the GPU that is simulated."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fmha_harness.devices.catalogue import device_with_cap, find_device
from fmha_harness.devices.device import HOST_MEMORY, Device

_MULTIPROCESSORS = {
    70: 80,
    75: 40,
    80: 108,
    86: 72,
    87: 16,
    89: 58,
    90: 132,
    100: 148,
    103: 148,
    120: 170,
    121: 48,
}
"""Of the first model of each capability in the catalogue. They stand for its other models too."""
_AMD = {
    "MI250X": ("gfx90a", 110),
    "MI300X": ("gfx942", 304),
    "MI355X": ("gfx950", 256),
    "ROCm": ("gfx942", 304),
}
_MOST_BLOCKS, _MOST_THREADS = 32, 2048
"""On one multiprocessor."""
_USUAL_MULTIPROCESSORS, _USUAL_SHARED_MEMORY = 132, 64 << 10


def simulated_device(mocked: Device | None) -> Device:
    """The GPU that is simulated under this `--mock-gpu`: an H100, unless it names one that Triton compiles
    for."""
    is_known = mocked is not None and (mocked.is_gpu or mocked.name in _AMD)
    return replace(mocked if mocked and is_known else find_device("H100"), simulated=True)


class Model(NamedTuple):
    name: str
    architecture: int | str
    """As Triton names it: 90, or `gfx942`."""
    memory: int
    shared_memory: int
    multiprocessors: int

    @classmethod
    def of(cls, device: Device) -> Model:
        name, architecture = f"NVIDIA {device.name.removeprefix('NVIDIA ')}", device.compute_cap
        multiprocessors = _MULTIPROCESSORS.get(device.compute_cap, _USUAL_MULTIPROCESSORS)
        if device.name in _AMD:
            shared = device.shared_memory or _USUAL_SHARED_MEMORY
            gfx, multiprocessors = _AMD[device.name]
            return cls(
                f"AMD Instinct {device.name}", gfx, device.memory or HOST_MEMORY, shared, multiprocessors
            )
        shared = (
            device.shared_memory or device_with_cap(device.compute_cap).shared_memory or _USUAL_SHARED_MEMORY
        )
        return cls(name, architecture, device.memory or HOST_MEMORY, shared, multiprocessors)

    @property
    def is_amd(self) -> bool:
        return isinstance(self.architecture, str)

    @property
    def warp_size(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def capability(self) -> tuple[int, int]:
        if isinstance(self.architecture, str):
            return int(self.architecture[3]), int(self.architecture[4])
        return divmod(self.architecture, 10)

    def most_resident(self, warps: int) -> int:
        """The programs that it can hold at once, if registers and shared memory don't limit them."""
        return self.multiprocessors * min(_MOST_BLOCKS, max(_MOST_THREADS // (warps * self.warp_size), 1))

    @property
    def has_tf32(self) -> bool:
        return (
            self.architecture == "gfx942" if isinstance(self.architecture, str) else self.architecture >= 80
        )
