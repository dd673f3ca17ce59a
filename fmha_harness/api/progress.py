"""What a check says as it goes: under a bar on a terminal, and among a few counts in a log."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from fmha_harness.wording import printable

if TYPE_CHECKING:
    import rich.progress

_LOG_SECONDS = 15.0
"""Until the first count in a log. Each later one waits twice as long, up to a minute."""


class Progress:
    def __init__(self, shown: bool) -> None:
        self.total = self._done = 0
        self._shown, self._pause = shown, _LOG_SECONDS
        self._said: list[str] = []
        self._bar: rich.progress.Progress | None = None
        self._started = self._logged = time.monotonic()

    def __enter__(self) -> None:
        if self._shown and sys.stdout.isatty():
            from rich import progress

            self._bar = progress.Progress(
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                "{task.fields[failed]} failed",
                progress.TimeElapsedColumn(),
                transient=True,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=None, failed=0)
            self._bar.start()

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def expect(self, cases: int) -> None:
        self.total += cases

    def advance(self, failed: int) -> None:
        self._done += 1
        if self._bar:
            self._bar.update(self._task, completed=self._done, total=self.total, failed=failed)
        elif self._shown and (now := time.monotonic()) - self._logged > self._pause:
            self._logged, self._pause = now, min(2 * self._pause, 4 * _LOG_SECONDS)
            print(
                f"[{self._done}/{self.total}] {failed} failed, {now - self._started:.0f} s",
                file=sys.stderr,
                flush=True,
            )

    def say(self, message: str) -> None:
        """The message is never markup, and never wrapped: it may hold a command to paste."""
        self._said.append(message := printable(message))
        if self._bar:
            self._bar.console.out(message, highlight=False)
        elif self._shown:
            print(message, flush=True)

    def transcript(self) -> str:
        return "\n".join(self._said)
