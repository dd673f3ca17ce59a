"""The lines with which a wrapper imports its kernel, from whichever folder it is run."""

from __future__ import annotations

import importlib.util
import keyword
import os
from importlib.machinery import PathFinder
from pathlib import Path

from fmha_harness.errors import HarnessError
from fmha_harness.kernels.names import absolute, adapter_target
from fmha_harness.kernels.worker.importing import place_of

_HERE = "Path(__file__).resolve().parent"


def is_name(text: object) -> bool:
    return type(text) is str and text.isidentifier() and not keyword.iskeyword(text)


def source_file(name: str, base: Path) -> Path | None:
    """The kernel's file, if it is named as one or its module lies in `base`."""
    where = name.rpartition(":")[0]
    if where.endswith(".py"):
        return absolute(where, base)
    spec = PathFinder.find_spec(where.partition(".")[0], [str(base)])
    return base.joinpath(*where.split(".")).with_suffix(".py") if spec else None


def import_lines(name: str, base: Path, wrapper: Path) -> str:
    where, _, attribute = (adapter_target(name) or name).rpartition(":")
    first, *rest = attribute.split(".")
    if not all(map(is_name, (first, *rest))):
        raise HarnessError(f"{attribute!r} is no Python name; give the function one")
    file, module = source_file(name, base), where
    folder = file.parent if file and where.endswith(".py") else base
    if file and where.endswith(".py"):
        module = file.stem if is_name(file.stem) and _is_free(file) and place_of(file)[0] == folder else ""
    relative = os.path.relpath(folder.resolve(), wrapper.resolve().parent)
    place = _HERE if relative == "." else f"{_HERE} / {relative!a}"
    if not all(map(is_name, module.split("."))) or module.partition(".")[0] == wrapper.stem:
        target = f"{file.name if file and where.endswith('.py') else where}:{attribute}"
        return f"theirs = find_function({target!a}, {place})"
    lines = [f"sys.path.insert(0, str({place}))"] if file else []
    late = "  # noqa: E402" if lines else ""
    lines.append(f"from {module} import {first} as theirs{late}")
    return "\n".join(lines + ([f"theirs = theirs.{'.'.join(rest)}"] if rest else []))


def _is_free(file: Path) -> bool:
    """Whether importing its name gives this file, and not a module that is installed."""
    try:
        spec = importlib.util.find_spec(file.stem)
    except ValueError:
        return False
    return spec is None or spec.origin == str(file)
