"""Loads a project's `rules/` folder. A new file there needs no registration."""

from __future__ import annotations

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pkgutil
import re
import sys
import traceback
from pathlib import Path
from typing import Any

from fmha_harness.errors import SetupError
from fmha_harness.filters.rule import Conditional, Rule, flatten


def export_rules(namespace: dict[str, Any]) -> list[str]:
    """For `rules/__init__.py`: puts every file's rules in the package, and returns their names."""
    found = _scan(namespace["__name__"], namespace["__path__"])
    namespace.update(found)
    return list(found)


def load_rules(folder: Path) -> list[Rule]:
    """Every rule in the folder, in the order of file names and then of definition."""
    try:
        if folder.is_dir():
            os.listdir(folder)  # pkgutil would take an unreadable folder for an empty one
        name = _package_name(folder)
        if name not in sys.modules:
            _import_package(name, folder)
        return flatten(list(_scan(name, [str(folder)]).values()))
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        raise _unloadable(error, folder / "__init__.py") from None


def _package_name(folder: Path) -> str:
    """The folder's own name, so that test files share these modules, unless another package has it."""
    module = sys.modules.get(folder.name)
    if module is not None:
        places = getattr(module, "__path__", [])
    elif spec := importlib.util.find_spec(folder.name):
        places = spec.submodule_search_locations or []
    else:
        return folder.name
    if any(Path(place).resolve() == folder.resolve() for place in places):
        return folder.name
    return f"_fmha_rules_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"


def _import_package(name: str, folder: Path) -> None:
    init = folder / "__init__.py"
    spec = importlib.util.spec_from_file_location(name, init) if init.is_file() else None
    spec = spec or importlib.machinery.ModuleSpec(name, None)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        if init.is_file() and spec.loader:
            spec.loader.exec_module(module)
        else:
            export_rules(vars(module))
    except BaseException:
        del sys.modules[name]
        raise


def _scan(package: str, path: list[str]) -> dict[str, Any]:
    """A rule is a public function that a file defines, or a public `Rule` that it makes."""
    found: dict[str, Any] = {}
    files: dict[str, str] = {}
    for file in sorted(info.name for info in pkgutil.iter_modules(path)):
        if file.startswith(("_", "test_", "conftest")):
            continue
        try:
            module = importlib.import_module(f"{package}.{file}")
        except SetupError:
            raise
        except (Exception, SystemExit) as error:
            raise _unloadable(error, Path(path[0], f"{file}.py")) from None
        for name, value in vars(module).items():
            defined_here = inspect.isfunction(value) and value.__module__ == module.__name__
            if name.startswith("_") or not (defined_here or isinstance(value, Rule)):
                continue
            if found.setdefault(name, value) is not value:
                raise SetupError(
                    f"both {files[name]}.py and {file}.py in {path[0]} define {name}; rename one"
                )
            files.setdefault(name, file)
            if isinstance(value, Conditional) and value.name.startswith(("when_", "unless_")):
                value.__name__ = name
    return found


def _unloadable(error: BaseException, file: Path) -> SetupError:
    """`file` was being imported. It is to blame unless the error knows of a line in its folder."""
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{f.filename}:{f.lineno}" for f in frames if Path(f.filename).is_relative_to(file.parent)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append(f"{error.filename}:{error.lineno}")
    cause = f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
    fix = "save that file as UTF-8" if re.search("null bytes|decode|UTF-8", cause) else "mend that file"
    return SetupError(f"the rules can't be loaded: {places[-1] if places else file}: {cause}; {fix}")
