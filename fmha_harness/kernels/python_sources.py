"""The files that a Python kernel depends on, beyond those that importing it has loaded."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path

from fmha_harness.kernels.installed import is_installed
from fmha_harness.kernels.names import absolute, adapter_target
from fmha_harness.kernels.worker.ownership import is_kernels

_HARNESS = Path(__file__).resolve().parents[1]
"""Every fingerprint holds all of it."""
_C_LIKE = (".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp")
_CODE = (".py", ".so", ".ptx", ".cubin", *_C_LIKE)
_INCLUDE = re.compile(rb'#\s*include\s*["<]([^">\n]+)')
_MOST_PACKAGE_FILES = 500
_LARGEST_INSTALLED = 64 << 20
"""Of a larger package or file, pip's record stands for what is not read."""


def python_sources(name: str, loaded: Iterable[Path], base: Path) -> set[Path]:
    """A guess, made before any launch. One that then uses another file is never resumed."""
    packages = (
        set() if ".py:" in name else {(adapter_target(name) or name).partition(":")[0].partition(".")[0]}
    )
    pending, found = list(loaded), set[Path]()
    pending += [absolute(name.rpartition(":")[0], base)] if ".py:" in name else []
    while pending:
        if (file := pending.pop().resolve()) in found:
            continue
        found.add(file)
        if file.suffix in _C_LIKE:
            headers = (file.parent / os.fsdecode(header) for header in _INCLUDE.findall(file.read_bytes()))
            pending += filter(os.path.isfile, headers)
        if file.suffix == ".py" and not (is_installed(file) or file.is_relative_to(_HARNESS)):
            for path, package in {*_mentioned(file)}:
                if package == _HARNESS.name:
                    continue
                pending += [folder / path for folder in (file.parent, base) if os.path.isfile(folder / path)]
                packages.add(package)
    found.update(file.resolve() for package in packages for file in _package_files(package))
    return {file for file in found if not (is_installed(file) and file.stat().st_size > _LARGEST_INSTALLED)}


def _package_files(package: str) -> list[Path]:
    """A kernel under development is edited where it is installed, and reinstalled under one version."""
    if not (package.isidentifier() and is_kernels({"__name__": package})):
        return []
    spec = PathFinder.find_spec(package)
    if spec is None:
        return []
    files = (file for folder in spec.submodule_search_locations or () for file in Path(folder).rglob("*"))
    code = (file for file in files if file.suffix in _CODE and file.is_file())
    inside = list(islice(code, _MOST_PACKAGE_FILES + 1))
    inside = inside if len(inside) <= _MOST_PACKAGE_FILES else []
    return [Path(spec.origin), *inside] if spec.origin else inside


def _mentioned(file: Path) -> Iterator[tuple[str, str]]:
    """What a function may import or compile on its first call: a relative path, and a package or nothing."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}", node.level)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            for argument in node.args[:1]:
                yield from _module_files(str(getattr(argument, "value", "")))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(_CODE):
            yield node.value, ""


def _module_files(module: str, level: int = 0) -> Iterator[tuple[str, str]]:
    parts = module.strip(".").split(".")
    for end in range(1, len(parts) + 1):
        for ending in (".py", "/__init__.py"):
            yield "../" * (level - 1) + "/".join(parts[:end]) + ending, "" if level else parts[0]
