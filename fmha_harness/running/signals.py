"""Makes SIGTERM and SIGHUP end a run as Ctrl-C does: with a verdict and a closed report."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_CLOSING_SECONDS = 10.0
"""`timeout` and a closing terminal each send their signal twice. The second must not cut the report short."""


class Terminated(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(f"stopped by {self.signal.name}")


class _Handler:
    def __init__(self) -> None:
        self._quiet_until = 0.0

    def __call__(self, number: int, _: object) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _CLOSING_SECONDS
            raise Terminated(number)


@contextmanager
def signals_as_interrupts(*, resend: bool = False) -> Iterator[None]:
    """A signal that the program ignores or handles is left to it. With `resend`, ours end the process."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = [number for number in _SIGNALS if is_main and signal.getsignal(number) is signal.SIG_DFL]
    handler = _Handler()
    for number in ours:
        signal.signal(number, handler)
    try:
        yield
    except Terminated as stop:
        if resend and stop.signal in ours:
            _restore(handler)
            signal.raise_signal(stop.signal)
        raise
    finally:
        _restore(handler)


def _restore(only: _Handler | None = None) -> None:
    for number in _SIGNALS:
        if isinstance(handler := signal.getsignal(number), _Handler) and only in (None, handler):
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore)  # multiprocessing ends its children by SIGTERM
