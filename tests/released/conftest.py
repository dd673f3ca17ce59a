"""stored/ holds what release 0.1.0 wrote. Never write it again: add a later release's files beside it.

Its Python files end in .txt, so that no tool takes them for ours. Only folders and host names were edited.
"""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def released(project):
    """The project that the release's `init` wrote, with the files of its runs and their kernel."""
    for folder in ("rules", "tests"):
        shutil.rmtree(project.path / folder)
    for source in (STORED / "project", STORED):
        shutil.copytree(
            source,
            project.path,
            ignore=shutil.ignore_patterns("project"),
            copy_function=lambda old, new: shutil.copy(old, new.removesuffix(".txt")),
            dirs_exist_ok=True,
        )
    (project.path / "waivers.toml").rename(project.path / "waived.toml")  # the plan was made without it
    project.executable("bin/fmha.exe", (STORED / "fmha.sh").read_text())
    return project
