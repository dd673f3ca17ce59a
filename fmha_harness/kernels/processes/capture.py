"""Keeps a bounded part of a process's output."""

from collections.abc import Sequence

from fmha_harness.wording import printable

KEEP = 32 << 10
"""Bytes kept of each of three parts: the start, the end, and the report lines between them."""
_LONGEST_LINE = 1 << 10


class Capture:
    def __init__(self, keywords: Sequence[bytes] = ()) -> None:
        """A line that holds a keyword survives even in the midst of a flood."""
        self._keywords = keywords
        self._head = bytearray()
        self._tail = bytearray()
        self._rescued: dict[bytes, None] = {}
        self._rescued_bytes = dict.fromkeys(keywords, 0)
        self._dropped = 0

    def feed(self, data: bytes) -> None:
        if len(self._head) < KEEP:
            # The head ends with a whole line, so that no report line is torn.
            room = KEEP - len(self._head)
            self._head += data[:room]
            data = data[room:]
            if len(self._head) == KEEP and (end := self._head.rfind(b"\n", -_LONGEST_LINE) + 1):
                self._tail += self._head[end:]
                self._head[end:] = b"\0" * (KEEP - end)
        self._tail += data
        if len(self._tail) > 2 * KEEP:
            excess = len(self._tail) - KEEP
            cut = self._tail.find(b"\n", excess, excess + _LONGEST_LINE) + 1 or excess
            self._rescue(cut)
            del self._tail[:cut]
            self._dropped += cut

    def _rescue(self, end: int) -> None:
        for keyword in self._keywords:
            at = self._tail.find(keyword, 0, end + len(keyword) - 1)
            while at >= 0 and self._rescued_bytes[keyword] < KEEP // len(self._keywords):
                earliest = max(0, at - 80)
                start = self._tail.rfind(b"\n", earliest, at) + 1 or earliest
                line = bytes(self._tail[start : at + 200]).split(b"\n")[0]
                if line not in self._rescued:
                    self._rescued[line] = None
                    self._rescued_bytes[keyword] += len(line)
                at = self._tail.find(keyword, start + len(line), end + len(keyword) - 1)

    def text(self) -> str:
        parts = [bytes(self._head), bytes(self._tail)]
        if self._dropped:
            parts[1:1] = [b"\n".join([b"", b"[%d bytes left out]" % self._dropped, *self._rescued, b""])]
        return printable(b"".join(parts).decode(errors="replace"))
