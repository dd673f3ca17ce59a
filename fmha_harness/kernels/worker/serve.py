"""The warm worker. It loads a kernel, and replies to each request that it reads."""

from __future__ import annotations

import atexit
import faulthandler
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.kernels.case_flags import read_case
from fmha_harness.kernels.python.options import RunOptions
from fmha_harness.kernels.python.protocol import (
    Body,
    Compiling,
    Description,
    Exported,
    Refusal,
    Reply,
    Request,
    Unusable,
)
from fmha_harness.kernels.python.wrappers import UnreadKernel
from fmha_harness.kernels.worker.loader import announcing_imports, load, loading, preload
from fmha_harness.kernels.worker.provenance import Provenance
from fmha_harness.simulator import clock
from fmha_harness.wording import printable

if TYPE_CHECKING:
    from fmha_harness.kernels.worker.isolation.link import Link
    from fmha_harness.oracle.subject import Subject


def load_traced(
    name: str, base: Path, options: RunOptions, *, private: Sequence[int]
) -> tuple[Subject, Provenance | Link]:
    """With what tells of the kernel's files. An isolated kernel gets none of the `private` descriptors."""
    if not options.isolate:
        provenance = Provenance()
        return load(name, base, options), provenance
    with loading(name):
        preload(oracle=False)
        from fmha_harness.kernels.worker.isolation.link import Link

        link = Link(name, base, options, private)
        atexit.register(link.close)
        from fmha_harness.kernels.worker.isolation.subject import IsolatedSubject
    return IsolatedSubject(link), link


def before_forks(name: str, folder: str, *options: str) -> None:
    preload(oracle="--isolate" not in options)


def serve(connection: socket.socket, name: str, folder: str, *words: str) -> None:
    faulthandler.enable()  # a segfault then shows the kernel's Python line
    base, (options, _) = Path(folder), RunOptions.take_from(words)
    pid, number = os.getpid(), 0

    def send(body: Body, loaded: list[bytes]) -> None:
        if os.getpid() != pid:  # a fork of the kernel's has found its way here
            os._exit(0)
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        connection.sendall(msgspec.json.encode(Reply(number, body, loaded)) + b"\n")

    try:
        with announcing_imports(lambda news: send(news, [])):
            subject, provenance = load_traced(name, base, options, private=[connection.fileno()])
        files = provenance.new_files()
        send(_describe(subject, provenance.versions(), files), files)
        clock.LISTENERS.append(lambda is_busy: send(Compiling(is_busy), []))
        for line in connection.makefile("rb"):
            request = msgspec.json.decode(line, type=Request)
            number = request.number
            send(_answer(subject, request, name, base), provenance.new_files())
    except SetupError as error:
        send(Unusable(printable(str(error)), isinstance(error, UnreadKernel)), [])


def _describe(subject: Subject, versions: dict[str, str], files: list[bytes]) -> Description:
    import torch

    from fmha_harness.contract.claims import near_misses
    from fmha_harness.kernels.worker.own_checks import may_have_checks

    versions = versions | {"cpu": torch.backends.cpu.get_cpu_capability()}
    try:
        device, no_device = subject.device(FmhaArgs()).type, None
    except SetupError as error:  # a dry run can do without the device
        device, no_device = subject.claims.devices[0], str(error)
    if device == "cuda" and not no_device and (cudnn := torch.backends.cudnn.version()):
        base = 10000 if cudnn >= 90000 else 1000
        versions["cudnn"] = f"{cudnn // base}.{cudnn % base // 100}.{cudnn % 100}"
    warnings = near_misses(subject.function)
    device = "cuda" if subject.is_simulated_cuda(FmhaArgs()) else device
    is_simulated = bool(subject.gpu and subject.gpu.simulated)
    has_checks = subject.claims.own_checks and may_have_checks(Path(os.fsdecode(file)) for file in files)
    claims, refuses = subject.claims.to_json(), subject.has_own_limits
    return Description(claims, refuses, warnings, versions, device, no_device, is_simulated, has_checks)


def _answer(subject: Subject, request: Request, name: str, base: Path) -> Body:
    from fmha_harness.kernels.worker.execute import execute, refusal

    if request.ask == "run":
        return execute(subject, request.flags, watch=request.watch, hint=request.hint)
    if request.ask == "refusal":
        return Refusal(refusal(subject, read_case(request.flags)))
    if request.ask == "own_limit":
        from fmha_harness.kernels.worker.asking import asker_of

        return Refusal(asker_of(subject).limit(read_case(request.flags)))
    if request.ask == "diagnose":
        from fmha_harness.kernels.worker.execute import explain

        return explain(subject, request.flags)
    if getattr(subject, "is_isolated", False):
        raise SetupError("an isolated kernel can't be exported; leave out --isolate")
    from fmha_harness.kernels.worker.export import export

    export(subject, read_case(request.flags), name, base, Path(os.fsdecode(request.folder)))
    return Exported()
