"""The one place in a run that knows what has been launched, and who holds which GPU.

It lives in the process that writes the report. Runners talk to it in plain data, so that xdist's channels
can carry the talk to workers on any machine, and a lost worker's claims end with its channel.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from queue import SimpleQueue
from typing import Any, Protocol, cast

from fmha_harness.running.leases import LeaseRequest, Leases

Message = tuple[str, Any]
Record = dict[str, Any]
"""A `Launch`, as plain data."""
Reply = Callable[[Any], None]


class Connection(Protocol):
    """A runner's way to the broker."""

    def send(self, message: Message, /) -> None: ...

    def receive(self) -> Any: ...


class Broker:
    """Takes four messages:

    `claim` a key: answered with the record of that launch, or with None if the client is to launch it.
    `settle` a claim with a record, or with None to give it up.
    `lease` a GPU: answered with its UUID once there is room.
    `release` it.
    """

    def __init__(self, earlier: Mapping[str, Record]) -> None:
        self._records = dict(earlier)
        self._claims: dict[str, list[Reply]] = {}
        """For each launch under way, the client that does it and then those that wait for it."""
        self._leases = Leases()
        self._lock = threading.Lock()  # each worker's messages arrive in a thread of their own

    def handle(self, client: Reply, message: Message) -> None:
        """A client is known by the function that answers it."""
        verb, body = message
        with self._lock:
            if verb == "claim":
                answers = self._claim(client, body)
            elif verb == "settle":
                answers = self._settle(client, *body)
            elif verb == "lease":
                answers = self._leases.request(client, LeaseRequest(*body))
            else:
                answers = self._leases.release(client)
        _answer(answers)

    def drop(self, client: Reply) -> None:
        """Hands a lost client's GPU and claim to those that wait for them."""
        with self._lock:
            answers: dict[Hashable, Any] = self._leases.release(client)
            for key in [key for key, clients in self._claims.items() if client in clients]:
                answers |= self._settle(client, key, None)
        _answer(answers)

    def _claim(self, client: Reply, key: str) -> dict[Hashable, Any]:
        if key in self._records:
            return {client: self._records[key]}
        self._claims.setdefault(key, []).append(client)
        return {client: None} if len(self._claims[key]) == 1 else {}

    def _settle(self, client: Reply, key: str, record: Record | None) -> dict[Hashable, Any]:
        clients = self._claims.pop(key)
        others = [other for other in clients if other != client]
        if record is not None:
            self._records[key] = record
            return dict.fromkeys(others, record)
        if others:
            self._claims[key] = others
        return {others[0]: None} if others and clients[0] == client else {}


def _answer(answers: Mapping[Hashable, Any]) -> None:
    for client, answer in answers.items():
        cast(Reply, client)(answer)


class LocalConnection:
    """That of a runner in the broker's own process."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._answers: SimpleQueue[Any] = SimpleQueue()

    def send(self, message: Message, /) -> None:
        self._broker.handle(self._answers.put, message)

    def receive(self) -> Any:
        return self._answers.get()
