"""A project: somebody's rules, sweeps and pytest set-up. The package carries one to start from."""

import os
from collections.abc import Iterable, Mapping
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
    """The nearest project, from here upwards; failing that, here."""
    return project_around([Path.cwd()]) or Path.cwd()


def project_around(places: Iterable[Path]) -> Path | None:
    """The nearest one that holds the first of these files or folders that is in any."""
    paths = (Path(os.path.abspath(place)) for place in places)
    folders = dict.fromkeys(folder for path in paths for folder in (path, *path.parents))
    return next(filter(_is_project, folders), None)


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
    return not _is_project(root) and rules_folder(root) != rules_folder(carried_project())


def waiver_file(root: Path) -> Path | None:
    path = root / "waivers.toml"
    return path if os.path.lexists(path) else None


def _is_project(folder: Path) -> bool:
    """Its conftest.py loads our plugin, or it has the rules that `init --kernel` writes."""
    return _holds(folder / "conftest.py", b"fmha_harness.plugin") or all(
        _holds(folder / guard, b"fmha_harness") for guard in GUARDS
    )


def _holds(file: Path, words: bytes) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK) and words in file.read_bytes()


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
