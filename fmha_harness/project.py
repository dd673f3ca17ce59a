"""A project: somebody's rules, sweeps and pytest set-up. The package carries one to start from."""

import os
from collections.abc import Mapping
from pathlib import Path

from fmha_harness.errors import HarnessError

_PARTS = ("conftest.py", "pytest.ini", "rules/*.py", "tests/sweeps/*.py")
GUARDS = ("rules/budget.py", "rules/memory.py")
"""The carried rules that any kernel needs: they keep a case within the machine."""


def carried_project() -> Path:
    """Inside the package when installed from a wheel; the checkout itself otherwise."""
    package = Path(__file__).resolve().parent
    return package / "_project" if (package / "_project").is_dir() else package.parent


def current_root() -> Path:
    """The nearest folder, from here upwards, whose conftest.py loads our plugin; failing that, here."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if _is_project(folder):
            return folder
    return here


def sweeps_root() -> Path:
    """The current project, or outside any the carried one."""
    root = current_root()
    return root if _is_project(root) else carried_project()


def rules_folder(root: Path) -> Path:
    """The project's own rules, or the carried ones where it has none."""
    own = root / "rules"
    speaks_of_us = any(b"fmha_harness" in file.read_bytes() for file in own.glob("*.py"))
    return own if own.is_dir() and (speaks_of_us or _is_project(root)) else carried_project() / "rules"


def lacks_usual_rules(root: Path) -> bool:
    """Whether a stray `rules/` has taken the place of the carried rules, the guards among them."""
    stray = not _is_project(root) and rules_folder(root) != rules_folder(carried_project())
    return stray and not all((root / guard).is_file() for guard in GUARDS)


def waiver_file(root: Path) -> Path | None:
    path = root / "waivers.toml"
    return path if os.path.lexists(path) else None


def _is_project(folder: Path) -> bool:
    conftest = folder / "conftest.py"
    return conftest.is_file() and b"fmha_harness.plugin" in conftest.read_bytes()


def write_project(target: Path) -> list[Path]:
    """Copies the carried project, and returns the new files."""
    source = carried_project()
    paths = [path for part in _PARTS for path in sorted(source.glob(part))]
    return write_files(target, {path.relative_to(source): path.read_bytes() for path in paths})


def write_files(target: Path, files: Mapping[Path, bytes]) -> list[Path]:
    """Returns those that are new. It writes nothing if a file would be lost."""
    present = [file for file in files if os.path.lexists(target / file)]
    clashes = [
        str(file)
        for file in present
        if not (target / file).is_file() or (target / file).read_bytes() != files[file]
    ]
    if clashes:
        raise HarnessError(
            f"{target} already has its own {', '.join(clashes)}; nothing was written. Choose another folder."
        )
    written = [file for file in files if file not in present]
    for file in written:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        (target / file).write_bytes(files[file])
    return written
