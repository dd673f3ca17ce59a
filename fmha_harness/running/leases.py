"""Decides which launch may use which GPU, and when."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from itertools import count
from typing import NamedTuple

_USABLE_SHARE = 0.9
"""The driver keeps some memory for itself."""


class LeaseRequest(NamedTuple):
    gpus: Mapping[str, int]
    """The memory of each GPU that would do, by UUID."""
    memory: int
    alone: bool = False
    prefer: str | None = None
    """Where the client has a warm worker."""


class Leases:
    """A client holds one lease at most. Requests are served in order, so a big one can't be starved."""

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[str, LeaseRequest]] = {}
        self._waiting: dict[Hashable, LeaseRequest] = {}
        self._last_used: dict[str, int] = {}
        self._clock = count(1)

    def request(self, client: Hashable, request: LeaseRequest) -> dict[Hashable, str]:
        """Returns the leases that begin now, as `release` does."""
        self._waiting[client] = request
        return self._grant()

    def release(self, client: Hashable) -> dict[Hashable, str]:
        self._held.pop(client, None)
        self._waiting.pop(client, None)
        return self._grant()

    def _grant(self) -> dict[Hashable, str]:
        granted: dict[Hashable, str] = {}
        reserved: set[str] = set()
        for client, request in list(self._waiting.items()):
            candidates = _large_enough(request)
            free = [uuid for uuid in candidates if uuid not in reserved and self._admits(uuid, request)]
            if not free:
                reserved.update(candidates)
                continue
            uuid = request.prefer if request.prefer in free else min(free, key=self._load)
            self._held[client] = (uuid, self._waiting.pop(client))
            self._last_used[uuid] = next(self._clock)
            granted[client] = uuid
        return granted

    def _tenants(self, uuid: str) -> list[LeaseRequest]:
        return [request for held, request in self._held.values() if held == uuid]

    def _load(self, uuid: str) -> tuple[int, int]:
        return len(self._tenants(uuid)), self._last_used.get(uuid, 0)

    def _admits(self, uuid: str, request: LeaseRequest) -> bool:
        """An idle GPU admits anything: only a launch can show that a case is too big."""
        together = [*self._tenants(uuid), request]
        return len(together) == 1 or (
            not any(tenant.alone for tenant in together)
            and sum(tenant.memory for tenant in together) <= _USABLE_SHARE * request.gpus[uuid]
        )


def _large_enough(request: LeaseRequest) -> list[str]:
    least = min(request.memory, max(request.gpus.values()))
    return [uuid for uuid, memory in request.gpus.items() if memory >= least]
