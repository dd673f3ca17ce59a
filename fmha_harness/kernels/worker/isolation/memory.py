"""Shared memory for the kernel's arguments: a memfd on a CPU, and CUDA IPC on a GPU.

Each of the oracle's buffers has a slot that mirrors all of it, guard bands included. It keeps that slot while
either process holds it, so addresses stay and come round again much as they do within one process.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef, reduce_tensor

from fmha_harness.devices.memcheck import keep_caching_and_guards
from fmha_harness.kernels.worker.isolation.messages import SharedTensor

_SMALLEST = 1 << 12
_LARGEST_KEPT = 32 << 20
"""A smaller slot is used again, since mapping fresh pages costs more than a small kernel does."""


class Lender:
    """The oracle's side."""

    def __init__(self) -> None:
        self._slots: dict[int, Tensor] = {}
        self._numbers = count()
        self._spare: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        self._leases: dict[StorageWeakRef, int] = {}
        self._new: dict[int, Any] = {}
        self._descriptors: list[int] = []
        self._stream: torch.cuda.Stream | None = None
        keep_caching_and_guards()  # CUDA IPC needs the first, and memcheck can't see a slot's bounds

    def lend(self, tensor: Tensor) -> SharedTensor:
        storage = tensor.untyped_storage()
        if (key := StorageWeakRef(storage)) not in self._leases:
            self._leases[key] = self._take(storage.nbytes(), tensor.device)
        place = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return SharedTensor(self._leases[key], storage.nbytes(), tensor.dtype, *place, tensor.requires_grad)

    def mirrors(self, tensors: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """The bytes of each buffer that was lent, and those of its slot."""
        storages = {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}
        return [(_bytes(s), self._slots[self._leases[key]][: s.nbytes()]) for key, s in storages.items()]

    def take_news(self) -> tuple[dict[int, Any], list[int]]:
        """The slots that the kernel's side has yet to map, and those that we hold no longer."""
        new, self._new = self._new, {}
        return new, _take_expired(self._leases)

    def settle(self, freed: Iterable[int]) -> None:
        """After a response: the new slots have been mapped, and these are held by neither side."""
        while self._descriptors:
            os.close(self._descriptors.pop())
        for slot in (self._slots.keys() - self._leases.values()).intersection(freed):
            memory = self._slots[slot]
            if len(memory) > _LARGEST_KEPT:
                del self._slots[slot]
            else:
                self._spare[len(memory), memory.device.type].append(slot)

    def _take(self, size: int, device: torch.device) -> int:
        size = size if size > _LARGEST_KEPT else max(_SMALLEST, 1 << (size - 1).bit_length())
        if spare := self._spare[size, device.type]:
            return spare.pop()
        slot = next(self._numbers)
        if device.type == "cpu":  # not in /dev/shm, which holds only 64 MiB in a container
            self._descriptors.append(os.memfd_create("fmha-harness"))
            self._new[slot] = (_map, (f"/proc/{os.getpid()}/fd/{self._descriptors[-1]}", size))
            self._slots[slot] = _map(*self._new[slot][1])
        else:
            self._slots[slot] = self._from_own_pool(size, device)
            self._new[slot] = reduce_tensor(self._slots[slot])
        return slot

    def _from_own_pool(self, size: int, device: torch.device) -> Tensor:
        """CUDA IPC exports a tensor's whole segment, so a slot must share none with the oracle.

        torch's allocator keeps a pool of segments for each stream. Unlike a `MemPool`, that pool exists in
        every release, and gives back its freed segments when memory runs short. Nothing runs on the stream.
        """
        if self._stream is None:
            self._stream = torch.cuda.Stream(device, priority=-1)  # ordinary streams are handed out in turn
        with torch.cuda.stream(self._stream):
            return torch.empty(size, dtype=torch.uint8, device=device)


class Borrower:
    """The kernel's side. The same tensor of the oracle's is the same object here, call after call."""

    def __init__(self) -> None:
        self._slots: dict[int, Tensor] = {}
        self._storages: dict[int, UntypedStorage] = {}
        self._tensors: defaultdict[int, dict[SharedTensor, tuple[Tensor, int]]] = defaultdict(dict)
        self._held: dict[StorageWeakRef, int] = {}

    def update(self, new_slots: dict[int, Any], released: Iterable[int]) -> None:
        self._slots |= {slot: rebuild(*arguments) for slot, (rebuild, arguments) in new_slots.items()}
        for slot in released:
            self._tensors.pop(slot, None)
            self._storages.pop(slot, None)
            if len(self._slots[slot]) > _LARGEST_KEPT:
                del self._slots[slot]

    def tensor(self, form: SharedTensor, version: int) -> Tensor:
        if form.slot not in self._storages:
            self._storages[form.slot] = self._slots[form.slot].untyped_storage()[: form.storage_bytes]
            self._held[StorageWeakRef(self._storages[form.slot])] = form.slot
        storage = self._storages[form.slot]
        tensor, seen = self._tensors[form.slot].get(form, (None, version))
        if tensor is None or tensor.grad_fn:
            tensor = torch.empty(0, dtype=form.dtype, device=storage.device)
            tensor.set_(storage, form.offset, form.shape, form.strides).requires_grad_(form.requires_grad)
        elif seen != version:  # a kernel may rightly cache by `_version`
            torch.autograd.graph.increment_version(tensor)
        self._tensors[form.slot][form] = (tensor, version)
        return tensor

    def take_freed(self) -> list[int]:
        return _take_expired(self._held)


def _take_expired(slots: dict[StorageWeakRef, int]) -> list[int]:
    return [slots.pop(key) for key in list(slots) if key.expired()]


def _map(path: str, size: int) -> Tensor:
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)


def _bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
