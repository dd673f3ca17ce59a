"""Makes the experiments in a process of their own: a wrong guess can crash or hang even a correct kernel."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import signal
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from fmha_harness.conventions.loading import import_lines
from fmha_harness.errors import HarnessError
from fmha_harness.kernels.processes.reaper import Reaper, set_mark
from fmha_harness.kernels.python.protocol import Loading
from fmha_harness.kernels.worker.loader import announcing_imports, find_function, limit_spinning, loading

_MOST_CRASHES, _MOST_HANGS = 24, 2
_START_SECONDS = 120
"""For importing torch and starting the device."""
_LAST_WORDS = 600


@dataclass(frozen=True)
class AdaptRequest:
    kernel: str
    base: Path
    file: Path
    device: str | None = None
    timeout: float = 60


@dataclass(frozen=True)
class Adapted:
    source: str
    notes: list[str]
    is_wrong: bool
    """Whether the kernel gave an answer that no known convention explains."""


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
    reaper = Reaper()
    try:
        while True:
            ending = _attempt(request, {death.key: death.how for death in deaths if death.key}, reaper)
            if isinstance(ending, Adapted):
                return ending
            if isinstance(ending, str):
                if not deaths:
                    raise HarnessError(ending)
                break
            deaths.append(ending)
            if not ending.key or len(deaths) >= _MOST_CRASHES or sum(d.hung for d in deaths) >= _MOST_HANGS:
                break
    finally:
        reaper.close()
    first = deaths[0]
    when = f"on the case {first.case}" if first.key else "while it is loaded"
    others = f", and did so on {len(deaths) - 1} more calls" if len(deaths) > 1 else ""
    fix = "Mend that, or raise --timeout" if first.hung else "Mend that, or let it check its arguments"
    words = f"\nIts last output:\n{first.last_words}" if first.last_words else ""
    raise KernelDied(f"the kernel {request.kernel} {first.how} {when}{others}. {fix}.{words}")


def _attempt(request: AdaptRequest, fatal: dict[str, str], reaper: Reaper) -> Adapted | _Death | str:
    limit_spinning()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.study"])  # so that a new start costs no import of torch
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.NamedTemporaryFile() as log, ours:
        child = context.Process(target=_work, args=(request, fatal, theirs, log.name, reaper.new_mark()))
        child.start()
        theirs.close()
        assert child.pid
        reaper.watch(child.pid)
        ample = max(request.timeout, _START_SECONDS)
        key, case, seconds, hung = None, "", ample, False
        try:
            with suppress(EOFError):
                while not (hung := not ours.poll(seconds)):
                    message: Adapted | str | Loading | tuple[str, str] = ours.recv()
                    if isinstance(message, Loading):
                        seconds = ample if message.imported else request.timeout
                    elif isinstance(message, tuple):
                        (key, case), seconds = message, request.timeout
                    else:
                        child.join(3)  # its exit handlers remove temporary files
                        return message
            child.join(0 if hung else 5)
        finally:
            child.kill()
            reaper.kill(child.pid)
            child.join(10)
        log.seek(max(os.path.getsize(log.name) - _LAST_WORDS, 0))
        words = log.read().decode(errors="replace").strip()
    return _Death(
        key, case, f"hangs for over {seconds:g} s" if hung else _ending(child.exitcode or 0), hung, words
    )


def _ending(code: int) -> str:
    return (
        f"crashes its process ({signal.strsignal(-code)})"
        if code < 0
        else f"ends its process (exit code {code})"
    )


def _work(request: AdaptRequest, fatal: dict[str, str], pipe: Connection, log: str, mark: int) -> None:
    os.setpgid(0, 0)
    set_mark(mark)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        with loading(request.kernel):
            from fmha_harness.conventions import bench, signature, source, study
            from fmha_harness.conventions.draft import WRONG

            with announcing_imports(pipe.send):
                function, suffix = signature.entry_of(find_function(request.kernel, request.base))
            lines = import_lines(request.kernel, request.base, request.file, suffix)
        draft = study.study(
            function, bench.Bench(function, fatal, lambda *news: pipe.send(news)), request.device
        )
        notes = list(map(source.one_line, study.notes(draft)))
        is_wrong = any(finding.flag == WRONG for finding in draft.findings.values())
        pipe.send(Adapted(source.wrapper(draft, notes, lines), notes, is_wrong))
    except HarnessError as error:
        pipe.send(str(error))
    except Exception:
        pipe.send(f"adapt failed, which is no verdict on the kernel:\n{traceback.format_exc()}")
    atexit._run_exitfuncs()
