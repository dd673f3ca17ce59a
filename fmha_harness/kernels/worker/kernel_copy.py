"""Copies a loaded kernel's source, so that it can be imported where this package is not installed."""

from __future__ import annotations

import ast
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_OURS = Path(__file__).parents[2]
_STAND_IN = f'''"""Stands in for fmha-harness, of which a kernel uses only the decorator and some types."""

__all__ = {sys.modules[_OURS.name].__all__!r}


def kernel(function=None, **declared):
    return function or (lambda function: function)


def __getattr__(name):
    if name not in __all__:
        raise AttributeError(name)
    return object
'''


_ENTRY = "fmha_entry.py"
_IMPORT = """from operator import attrgetter

from fmha_harness.kernels.worker.importing import import_module

attention = theirs = attrgetter({function!a})(import_module({module!a}, lambda package, error: None))
"""


def write_entry(target: Path, module: str, function: str, wrapper: str) -> tuple[str, str]:
    """For a kernel in a package, or one that needs a `wrapper`. Returns the module and function to call."""
    target.mkdir(parents=True, exist_ok=True)
    (target / _ENTRY).write_text(_IMPORT.format(module=module, function=function) + wrapper, "utf-8")
    return Path(_ENTRY).stem, "attention"


def copy_kernel(entry: Path | None, root: Path, target: Path) -> None:
    """`entry` is the kernel's own file. With it go what was imported from `root`, and from this package."""
    installed = [
        _OURS,
        *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
        *(Path(folder) for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))),
    ]
    copies = {
        file: file.relative_to(root)
        for file in map(loaded_file, list(sys.modules))
        if file and file.is_relative_to(root) and not any(map(file.is_relative_to, installed))
    }
    if entry and entry.parent == root:
        copies[entry] = Path(entry.name)
    elif entry and entry.is_relative_to(_OURS):
        copies[entry] = entry.relative_to(_OURS.parent)
    waiting = [*copies, *target.glob(_ENTRY)]
    while waiting:
        for file in set(_our_imports(waiting.pop())) - copies.keys():
            copies[file] = file.relative_to(_OURS.parent)
            waiting.append(file)
    for file, name in copies.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / name)
    (target / _OURS.name).mkdir(parents=True, exist_ok=True)
    (target / _OURS.name / "__init__.py").write_text(_STAND_IN)


def loaded_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) and Path(file).is_absolute() and Path(file).is_file() else None


def _our_imports(file: Path) -> Iterator[Path]:
    """The worker has loaded most of this package for itself, so only the source can tell."""
    for node in ast.walk(ast.parse(file.read_bytes() if file.suffix == ".py" else "")):
        if isinstance(node, ast.Name) and node.id == "__path__" and file.is_relative_to(_OURS):
            yield from file.parent.glob("*.py")  # a package that finds its own modules
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for first, *rest in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                names = (".".join([first, *rest[: count + 1]]) for count in range(len(rest)))
                yield from filter(None, map(loaded_file, names)) if first == _OURS.name else ()
