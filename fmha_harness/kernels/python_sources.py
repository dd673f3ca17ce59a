"""The files that a Python kernel depends on, beyond those that importing it has loaded."""

from __future__ import annotations

import ast
import os
from collections.abc import Container, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from fmha_harness.kernels.names import adapter_target

_HARNESS = Path(__file__).resolve().parents[1]
_JUDGES = ("adapters", "contract", "oracle", "attention", "kernels")
"""A pass means nothing once the oracle has changed."""
_CODE = (".py", ".so", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".ptx", ".cubin")


def python_sources(name: str, loaded: Iterable[Path], versioned: Container[str]) -> list[Path]:
    """`versioned` names the installed packages that are known by their version, and need not be read."""
    found = {file for part in _JUDGES for file in (_HARNESS / part).rglob("*.py")}
    package = (adapter_target(name) or name).partition(":")[0].partition(".")[0]
    if (
        ".py:" not in name
        and package.isidentifier()
        and package != _HARNESS.name
        and package not in versioned
    ):
        found.update(_installed(package))
    pending, seen = list(loaded), set[Path]()
    while pending:
        if (file := pending.pop().resolve()) not in seen:
            seen.add(file)
            pending += _mentioned(file) if file.suffix == ".py" and not file.is_relative_to(_HARNESS) else ()
    return sorted(found | seen)


def _installed(package: str) -> Iterator[Path]:
    """A kernel under development is reinstalled many times under one version."""
    if spec := PathFinder.find_spec(package):
        yield from [Path(spec.origin)] if spec.origin else ()
        for folder in spec.submodule_search_locations or ():
            yield from (file for file in Path(folder).rglob("*") if file.suffix in _CODE and file.is_file())


def _mentioned(file: Path) -> Iterator[Path]:
    """What a function may import or compile on its first call, where that lies beside the file."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        folder, names = file.parent, []
        if isinstance(node, ast.Import):
            names = [name for alias in node.names for name in _module_files(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            folder = folder.joinpath(*[".."] * (node.level - 1))
            names = [
                name for alias in node.names for name in _module_files(f"{node.module or ''}.{alias.name}")
            ]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_CODE):
            names = [node.value]
        yield from (folder / name for name in names if os.path.isfile(folder / name))


def _module_files(module: str) -> Iterator[str]:
    parts = module.strip(".").split(".")
    for end in range(1, len(parts) + 1):
        yield from ("/".join(parts[:end]) + ending for ending in (".py", "/__init__.py"))
