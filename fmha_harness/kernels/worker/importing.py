"""Imports a kernel's module from where it lies: alone, in a package, or in a checkout that is not built."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from fmha_harness.errors import HarnessError
from fmha_harness.kernels.worker.ownership import belongs_to_kernel

Tolerate = Callable[[str, Exception], None]
"""Hears of a package whose `__init__.py` has failed, and raises if the import should not go on."""

_PROJECT_MARKS = ("pyproject.toml", "setup.py", ".git")
_RELATIVE_IMPORT = re.compile(rb"^\s*from (\.+)[\w.]* import\b", re.MULTILINE)


def import_file(path: Path, base: Path, tolerate: Tolerate) -> ModuleType:
    """The file's neighbours can be imported, as for a script, and so can the packages of its project."""
    if not path.is_file():
        raise HarnessError(f"{path} does not exist")
    root, name = place_of(path)
    project = next((folder for folder in path.parents if _is_project(folder)), base)
    sys.path.insert(0, str(root))
    sys.path += [str(folder) for folder in (path.parent, project, project / "src", root.parent)]
    if root == path.parent:
        name = name if name.isidentifier() and name not in sys.modules else "_fmha_kernel"
        spec = _FromSource(name, str(path)).spec()
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        _FromSource(name, str(path)).exec_module(module)
        return module
    finder = _FromSource(name, str(path))
    sys.meta_path.insert(0, finder)
    try:
        return import_module(name, tolerate)
    finally:
        sys.meta_path.remove(finder)


def import_module(name: str, tolerate: Tolerate) -> ModuleType:
    """A package around it whose `__init__.py` fails is kept, with the names that it had by then."""
    parts = name.split(".")
    for package in (".".join(parts[:count]) for count in range(1, len(parts))):
        spec = None if package in sys.modules else importlib.util.find_spec(package)
        if spec and spec.loader and spec.submodule_search_locations is not None:
            sys.modules[package] = module = importlib.util.module_from_spec(spec)
            parent, _, child = package.rpartition(".")
            if parent:
                setattr(sys.modules[parent], child, module)
            try:
                spec.loader.exec_module(module)
            except Exception as error:
                tolerate(package, error)
    return importlib.import_module(name)


def place_of(path: Path) -> tuple[Path, str]:
    """The folder from which the file is imported, and its name as a module."""
    folders = list(takewhile(lambda folder: folder.name.isidentifier(), path.parents))
    depth = max((len(dots) for dots in _RELATIVE_IMPORT.findall(path.read_bytes())), default=0)
    for at, folder in enumerate(folders):
        if (folder / "__init__.py").is_file():
            depth = max(depth, at + 1)
        elif _is_project(folder) or at > depth:  # one folder on the way may lack the file
            break
    while depth and (depth > len(folders) or not belongs_to_kernel({"__name__": folders[depth - 1].name})):
        depth -= 1  # a folder named `triton` must not hide Triton
    names = [folder.name for folder in reversed(folders[:depth])]
    is_package = path.name == "__init__.py" and depth
    return path.parents[depth], ".".join(names if is_package else [*names, path.stem.replace(".", "_")])


def _is_project(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _PROJECT_MARKS)


class _FromSource(SourceFileLoader):
    """Cached bytecode would miss an edit that keeps the file's size, made within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)

    def spec(self) -> ModuleSpec:
        spec = importlib.util.spec_from_file_location(self.name, self.path, loader=self)
        assert spec is not None
        return spec

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return self.spec() if name == self.name else None
