"""The warm worker. It answers one JSON line for each that it reads, on a socket of its own."""

from __future__ import annotations

import faulthandler
import json
import os
import socket
import sys
import sysconfig
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import SetupError
from fmha_harness.kernels.worker.loader import load

if TYPE_CHECKING:
    from fmha_harness.oracle.subject import Subject

_LIBRARIES = ("torch", "triton", "jax", "onnxruntime", "flash_attn", "flash_attn_3", "flashinfer")


def serve(descriptor: int, name: str, base: Path) -> None:
    faulthandler.enable()  # a segfault then shows the kernel's Python line
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor).makefile("rw", encoding="ascii")

    def send(message: dict[str, Any]) -> None:
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        channel.write(json.dumps(message) + "\n")
        channel.flush()

    try:
        before = set(sys.modules)
        subject = load(name, base)
        send(_describe(subject, set(sys.modules) - before))
        for line in channel:
            send(_answer(subject, json.loads(line), name, base))
    except SetupError as error:
        send({"setup_error": str(error)})


def _describe(subject: Subject, imported: set[str]) -> dict[str, Any]:
    import torch

    from fmha_harness.contract.claims import near_misses

    versions = _versions() | {"cpu": torch.backends.cpu.get_cpu_capability()}
    description = {
        "claims": subject.claims.to_json(),
        "refuses": subject.has_own_limits,
        "warnings": near_misses(subject.function),
        "sources": _sources(imported),
        "versions": versions,
    }
    try:
        device = subject.device(FmhaArgs()).type
    except SetupError as error:  # a dry run can do without the device
        return description | {"device": subject.claims.devices[0], "no_device": str(error)}
    if device == "cuda" and (cudnn := torch.backends.cudnn.version()):
        base = 10000 if cudnn >= 90000 else 1000
        versions["cudnn"] = f"{cudnn // base}.{cudnn % base // 100}.{cudnn % 100}"
    return description | {"device": device}


def _sources(imported: set[str]) -> list[str]:
    """The files that came with the kernel. Installed packages are known by their versions instead."""
    installed = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *(folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))),
    )
    files = (vars(sys.modules[name]).get("__file__") for name in imported if name in sys.modules)
    return sorted(
        {f for f in files if isinstance(f, str) and os.path.isfile(f) and not f.startswith(installed)}
    )


def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        if name in sys.modules:
            try:
                versions[name] = str(getattr(sys.modules[name], "__version__", None) or version(name))
            except PackageNotFoundError:
                versions[name] = "0"
    return versions


def _answer(subject: Subject, request: dict[str, Any], name: str, base: Path) -> dict[str, Any]:
    from fmha_harness.kernels.worker.execute import execute, read_case

    if request["ask"] == "refusal":
        try:
            reason = subject.refusal(read_case(request["flags"]))
        except Exception as error:
            raise SetupError(f"the kernel's `refuses` raised {error!r}; mend it") from None
        return {"reason": reason and str(reason)}
    if request["ask"] == "diagnose":
        from fmha_harness.kernels.worker.explain import explain

        return asdict(explain(subject, request["flags"]))
    if request["ask"] == "export":
        from fmha_harness.kernels.worker.export import export

        export(subject, read_case(request["flags"]), name, base, Path(request["folder"]))
        return {}
    return asdict(execute(subject, request["flags"]))


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
