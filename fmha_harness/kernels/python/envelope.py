"""The reply of `fmha-harness run` under a wrapper.

It travels as one line of the standard output, since only that comes back through every wrapper, `ssh` and
`docker` included. The line begins with a random seal, so that nothing the kernel prints is taken for it.
"""

from __future__ import annotations

import re
import secrets
from contextlib import suppress

import msgspec

from fmha_harness.kernels.python.protocol import Reply

_LONGEST = 16 << 20


def sealed(seal: str, reply: Reply) -> bytes:
    return b"%s %s\n" % (seal.encode(), msgspec.json.encode(reply))


class Envelope:
    def __init__(self) -> None:
        self.seal = f"reply{secrets.token_hex(8)}"
        self._opening = f"{self.seal} {{".encode()  # a wrapper may echo the command, and the seal with it
        self._held = b""

    def feed(self, data: bytes) -> None:
        if self._held.startswith(self._opening):
            self._held += data * (b"\n" not in self._held and len(self._held) < _LONGEST)
        else:
            self._held += data
            start = self._held.find(self._opening)
            self._held = self._held[start if start >= 0 else -len(self._opening) :]

    def reply(self) -> Reply | None:
        with suppress(ValueError):
            return msgspec.json.decode(self._held.partition(b"\n")[0][len(self.seal) :], type=Reply)
        return None

    def removed_from(self, text: str) -> str:
        return re.sub(rf"{self.seal} \{{.*\n?", "", text)
