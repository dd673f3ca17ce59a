"""Each folder here holds what one release wrote. Never write it again: add a later release's beside it.

Its Python files end in .txt, so that no tool takes them for ours. Only folders and host names were edited.
"""

import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def restore(project, *sources):
    for folder in ("rules", "tests"):
        shutil.rmtree(project.path / folder)
    for source in sources:
        shutil.copytree(
            source,
            project.path,
            ignore=shutil.ignore_patterns("project"),
            copy_function=lambda old, new: shutil.copy(old, new.removesuffix(".txt")),
            dirs_exist_ok=True,
        )


@pytest.fixture
def released(project):
    """The project that the first release's `init` wrote, with the files of its runs and their kernel."""
    restore(project, HERE / "0.1.0/project", HERE / "0.1.0")
    (project.path / "waivers.toml").rename(project.path / "waived.toml")  # the plan was made without it
    project.executable("bin/fmha.exe", (HERE / "0.1.0/fmha.sh").read_text())
    return project


@pytest.fixture
def second_release(project):
    restore(project, HERE / "6bb834c")
    return project
