"""Makes the experiments in a process of their own: a wrong guess can crash or hang even a correct kernel."""

from __future__ import annotations

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from fmha_harness.errors import HarnessError
from fmha_harness.kernels.binaries.fmha_dialect import describe_exit
from fmha_harness.kernels.processes.fork_server import ForkServer, ProcessLost
from fmha_harness.kernels.processes.reaper import Reaper
from fmha_harness.kernels.python.protocol import Loading, Unusable
from fmha_harness.kernels.python.wrappers import SavedWrapper

_MOST_CRASHES, _MOST_HANGS = 24, 2
_START_SECONDS = 120
"""For importing torch and starting the device."""
_EXIT_SECONDS = 3
_LAST_WORDS = 600


@dataclass(frozen=True)
class AdaptRequest:
    kernel: str
    base: Path
    file: Path | None = None
    """Where the wrapper will lie, if it is to import the kernel itself."""
    device: str | None = None
    timeout: float = 60
    mock_gpu: str | None = None
    only_if: Literal["", "call", "features"] = ""
    """A kernel with the contract's signature gets a wrapper only if it differs from the contract in this."""
    variables: Mapping[str, str] = field(default_factory=dict)


class Adapted(msgspec.Struct, frozen=True, tag=True):
    wrapper: SavedWrapper | None
    notes: list[str] = []
    is_wrong: bool = False
    """Whether the kernel gave an answer that no known convention explains."""


class Calling(msgspec.Struct, frozen=True, tag=True):
    """The child is about to make this experiment."""

    key: str
    case: str


Message = Loading | Calling | Adapted | Unusable


class KernelDied(HarnessError):
    pass


@dataclass(frozen=True)
class _Death:
    key: str | None
    """Of the experiment. None while the kernel was being loaded."""
    case: str
    how: str
    hung: bool
    last_words: str


def adapt(request: AdaptRequest) -> Adapted:
    """After a death the inquiry starts anew, and counts that experiment as a wrong answer."""
    deaths: list[_Death] = []
    fields = (request.kernel, request.base, request.file, request.device, request.mock_gpu, request.only_if)
    arguments = [str(value or "") for value in fields]
    with (
        closing(Reaper()) as reaper,
        closing(ForkServer(f"{__package__}.child", arguments, reaper, request.variables)) as server,
    ):
        while True:
            ending = _attempt(
                server, {death.key: death.how for death in deaths if death.key}, request.timeout
            )
            if isinstance(ending, Adapted):
                return ending
            if isinstance(ending, Unusable):
                if not deaths:
                    raise HarnessError(ending.message)
                break
            deaths.append(ending)
            if not ending.key or len(deaths) >= _MOST_CRASHES or sum(d.hung for d in deaths) >= _MOST_HANGS:
                break
    first = deaths[0]
    when = f"on the case {first.case}" if first.key else "while it is loaded"
    others = f", and did so on {len(deaths) - 1} more calls" if len(deaths) > 1 else ""
    fix = "Mend that, or raise --timeout" if first.hung else "Mend that, or let it check its arguments"
    words = f"\nIts last output:\n{first.last_words}" if first.last_words else ""
    raise KernelDied(f"the kernel {request.kernel} {first.how} {when}{others}. {fix}.{words}")


def _attempt(server: ForkServer, fatal: dict[str, str], timeout: float) -> Adapted | Unusable | _Death:
    """`fatal` says, for each experiment that must not be made again, how it ended the process."""
    seconds = ample = max(timeout, _START_SECONDS)
    key, case = None, ""
    line: bytes | None = msgspec.json.encode(fatal)
    try:
        channel = server.fork(time.monotonic() + ample)
        try:
            while True:
                message = msgspec.json.decode(
                    channel.exchange(line, time.monotonic() + seconds), type=Message
                )
                line = None
                if isinstance(message, Adapted | Unusable):
                    channel.end(grace=_EXIT_SECONDS)
                    return message
                if isinstance(message, Calling):
                    key, case = message.key, message.case
                seconds = ample if isinstance(message, Loading) and message.imported else timeout
        finally:
            channel.end()
    except ProcessLost as lost:
        code = lost.completed.returncode
        how = f"hangs for over {seconds:g} s"
        if code is not None:
            how = f"{'crashes' if code < 0 else 'ends'} its process ({describe_exit(code)})"
        printed = f"{lost.completed.stdout}\n{lost.completed.stderr}".strip()
        return _Death(key, case, how, code is None, printed[-_LAST_WORDS:])
