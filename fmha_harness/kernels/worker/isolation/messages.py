"""What passes between the oracle's process and the kernel's.

The oracle's requests are pickled. What comes back is plain data, since a pickle could run code in the oracle.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from msgspec import Struct
from torch import Tensor

from fmha_harness.kernels.python.protocol import GpuNotes


class SharedTensor(NamedTuple):
    """A tensor in a slot of shared memory."""

    slot: int
    storage_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool


class KernelRequest(NamedTuple):
    ask: str
    """The name of a method of the kernel's side."""
    arguments: bytes
    new_slots: dict[int, Any]
    released: list[int]


class Loaded(Struct, tag=True):
    claims: dict[str, Any]
    objects: str
    """Those of the claims, as a Python literal."""
    unclaimed: tuple[str, ...]
    parameters: list[tuple[str, str | None]]
    """After q, k and v. Each default is a Python literal."""
    refuses: bool


class TensorBytes(Struct, tag=True):
    dtype: str
    shape: list[int]
    device: str
    requires_grad: bool
    data: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> TensorBytes:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        data = copy.view(-1).view(torch.uint8).numpy().tobytes() if copy.numel() else b""
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(dtype, list(tensor.shape), tensor.device.type, tensor.requires_grad, data)

    def tensor(self) -> Tensor:
        dtype = getattr(torch, self.dtype)
        flat = (
            torch.frombuffer(bytearray(self.data), dtype=dtype) if self.data else torch.empty(0, dtype=dtype)
        )
        return flat.view(self.shape).to(self.device)


class Other(Struct, tag=True):
    """What is no tensor, by the name of its type."""

    name: str


class Returned(Struct, tag=True):
    parts: list[TensorBytes | Other | None]
    is_tuple: bool = True
    tied: list[str] = []
    """The arguments, such as `out`, that the call has made a part of autograd's graph."""
    marks: set[str] = set()


class Refused(Struct, tag=True):
    reason: str | None


class Raised(Struct, tag=True):
    name: str
    base: str
    """The nearest built-in exception."""
    text: str
    trace: str
    broke_device: bool = False
    marks: set[str] = set()
    line: str | None = None


class Response(Struct):
    body: Loaded | Returned | Refused | Raised | GpuNotes
    files: list[bytes]
    versions: dict[str, str]
    freed: list[int]
    simulated: str | None
