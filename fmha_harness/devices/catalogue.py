"""The GPUs that can be mocked by name."""

import re
from dataclasses import replace

from fmha_harness.devices.accelerators import ACCELERATORS
from fmha_harness.devices.device import CPU, GIB, Device
from fmha_harness.errors import HarnessError, suggest

_VOLTA = "fp16"
_TURING = "fp16 int8"
_AMPERE = "fp16 bf16 int8"
_ADA = "fp16 bf16 int8 fp8"
_BLACKWELL = "fp16 bf16 int8 fp8 mxfp8 fp4"

# Name, capability, memory in GiB, shared memory in KiB, types. A model sold in several sizes has its
# largest, except where that size is rare. The first model of a capability stands for it.
_ROWS = (
    ("V100", 70, 32, 96, _VOLTA),
    ("Xavier", 72, None, 96, _TURING),
    ("T4", 75, 16, 64, _TURING),
    ("A100", 80, 80, 163, _AMPERE),
    ("A800", 80, 80, 163, _AMPERE),
    ("A30", 80, 24, 163, _AMPERE),
    ("A10", 86, 24, 99, _AMPERE),
    ("A10G", 86, 24, 99, _AMPERE),
    ("A40", 86, 48, 99, _AMPERE),
    ("RTX A6000", 86, 48, 99, _AMPERE),
    ("RTX 3090", 86, 24, 99, _AMPERE),
    ("Orin", 87, None, 163, _AMPERE),
    ("L4", 89, 24, 99, _ADA),
    ("L40", 89, 48, 99, _ADA),
    ("L40S", 89, 48, 99, _ADA),
    ("RTX 4090", 89, 24, 99, _ADA),
    ("RTX 6000 Ada", 89, 48, 99, _ADA),
    ("H100", 90, 80, 227, _ADA),
    ("H200", 90, 141, 227, _ADA),
    ("GH200", 90, 96, 227, _ADA),
    ("H800", 90, 80, 227, _ADA),
    ("H20", 90, 96, 227, _ADA),
    ("B200", 100, 180, 227, _BLACKWELL),
    ("GB200", 100, 186, 227, _BLACKWELL),
    ("B300", 103, 268, 227, _BLACKWELL),
    ("GB300", 103, 278, 227, _BLACKWELL),
    ("Rubin", 107, None, 227, _BLACKWELL),
    ("Thor", 110, None, 227, _BLACKWELL),
    ("RTX 5090", 120, 32, 99, _BLACKWELL),
    ("RTX PRO 6000", 120, 96, 99, _BLACKWELL),
    ("GB10", 121, 120, 99, _BLACKWELL),
)

CATALOGUE = tuple(
    Device(name, cap, memory and memory * GIB, shared << 10, frozenset(("fp32", "int4", *types.split())))
    for name, cap, memory, shared, types in _ROWS
)
_BY_CAP = {device.compute_cap: device for device in reversed(CATALOGUE)}
ARCHITECTURES = tuple(sorted(_BY_CAP))
_ALIASES = {"xdna": "amdnpu", "amdxdna": "amdnpu", "ai100": "qualcommai100", "inferentia1": "inferentia"}
_HOST_MEMORY_IN_NAME = {"GH200"}
"""`GH200 480GB` names the memory of its CPU."""
_CAPABILITY = re.compile(r"(?:sm)?([1-9][0-9]?)\.?([0-9])[af]?")


def device_with_cap(compute_cap: int) -> Device:
    if compute_cap == 0:
        return CPU
    return _BY_CAP.get(compute_cap) or Device(f"sm{compute_cap}", compute_cap)


def detected_gpu(name: str, compute_cap: int, memory: int | None, uuid: str) -> Device:
    """A real GPU, with what the catalogue knows of its architecture."""
    return replace(device_with_cap(compute_cap), name=name, memory=memory, uuid=uuid)


def find_device(name: str | int | float | Device) -> Device:
    """Takes `sm80`, `SM_80`, `80`, `8.0`, `A100`, `rtx-4090`, `NVIDIA A100-SXM4-40GB` or `tpu-v5e`."""
    if isinstance(name, Device):
        return name
    key = _key(str(name))
    key = _ALIASES.get(key, key)
    if number := _CAPABILITY.fullmatch(key):
        return device_with_cap(int(number[1] + number[2]))
    for device in (CPU, *CATALOGUE, *ACCELERATORS):
        if _key(device.name) == key:
            return device
    if variant := _variant(str(name).strip()):
        return variant
    names = [device.name for device in (*CATALOGUE, *ACCELERATORS)] + [f"sm{cap}" for cap in ARCHITECTURES]
    raise HarnessError(
        f"unknown device {str(name)[:80]!r}; {suggest(name, names)} (or give a capability, as sm80 or 8.0)"
    )


def _variant(name: str) -> Device | None:
    """A model with its form and size, as `nvidia-smi` prints it."""
    models = [model for model in CATALOGUE if _is_named(name.replace("_", " "), model)]
    if len(models) != 1 or not re.fullmatch(r"[\w .-]{1,80}", name):
        return None
    size = re.search(r"\b([0-9]+) ?GB?\b", name.replace("_", " "), re.IGNORECASE)
    if size and models[0].name not in _HOST_MEMORY_IN_NAME:
        return replace(models[0], name=name, memory=int(size[1]) * GIB)
    return replace(models[0], name=name)


def is_architecture(name: str) -> bool:
    """Whether a name for `find_device` gives a capability, not a model."""
    return _CAPABILITY.fullmatch(_key(name)) is not None


def is_model(device: Device, model: Device) -> bool:
    """Whether a device is of a catalogued model: `NVIDIA A100-SXM4-40GB` is an A100, but no A10."""
    return device.compute_cap == model.compute_cap and _is_named(device.name, model)


def _is_named(name: str, model: Device) -> bool:
    words = r"[\s_-]+".join(map(re.escape, re.split(r"[\s_-]+", model.name)))
    return re.search(rf"\b{words}\b", name, re.IGNORECASE) is not None


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|aws|[\s_-]", "", name.lower())
