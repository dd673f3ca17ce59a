"""Our side of one worker: numbered requests, and the replies to them."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fmha_harness.errors import SetupError
from fmha_harness.kernels.fmha_dialect import describe_exit
from fmha_harness.kernels.nursery import Nursery, ProcessLost
from fmha_harness.kernels.protocol import Description, Reply, Request, Unusable
from fmha_harness.kernels.wear import Wear

Wanted = TypeVar("Wanted")


class Session:
    def __init__(self, name: str, nursery: Nursery, seconds: float) -> None:
        """Starts a worker, which has so many seconds to load the kernel."""
        self.loaded: set[Path] = set()
        """The files that the kernel has imported or read."""
        self.history: list[list[str]] = []
        """The cases that it has run, each as its flags."""
        self._number = 0
        deadline = time.monotonic() + seconds
        try:
            self._channel = nursery.fork(deadline)
            self.description = self._exchange(None, Description, deadline)
        except ProcessLost as lost:
            code = lost.completed.returncode
            cause = f"still importing after {seconds:g} s" if code is None else describe_exit(code)
            last = " ".join(lost.completed.stderr.splitlines()[:4])[:400]
            raise SetupError(f"the kernel {name} can't be loaded: {cause}. {last}".strip()) from None
        self.wear = Wear(self._channel.child.pid)
        self.take_output()

    @property
    def is_alive(self) -> bool:
        return self._channel.lost is None

    def ask(self, wanted: type[Wanted], seconds: float, **request: Any) -> Wanted:
        """Raises ProcessLost if the worker dies or takes too long."""
        self._number += 1
        line = msgspec.json.encode(Request(self._number, **request))
        return self._exchange(line, wanted, time.monotonic() + seconds)

    def take_output(self) -> tuple[str, str]:
        return self._channel.child.take_output()

    def close(self) -> None:
        self._channel.end()

    def _exchange(self, line: bytes | None, wanted: type[Wanted], deadline: float) -> Wanted:
        try:
            reply = self._decode(self._channel.exchange(line, deadline))
            while reply.number != self._number:
                reply = self._decode(self._channel.exchange(None, deadline))
        except BaseException:  # on Ctrl-C, the worker is still busy
            self.close()
            raise
        self.loaded.update(Path(os.fsdecode(file)) for file in reply.loaded)
        if isinstance(reply.body, Unusable):
            self.close()
            raise SetupError(reply.body.message)
        assert isinstance(reply.body, wanted)
        return reply.body

    def _decode(self, line: bytes) -> Reply:
        try:
            return msgspec.json.decode(line, type=Reply)
        except ValueError:  # the kernel wrote to a descriptor that is not its own
            raise ProcessLost(self._channel.end()) from None
