"""Each folder here holds what one release wrote. Never write it again: add a later release's beside it.

Its Python files end in .txt, so that no tool takes them for ours. Only folders and host names were edited.
"""

import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
UPGRADE = {
    "fmha_harness.build": "fmha_harness.bundled",
    "fmha_harness.cases.meaning": "fmha_harness.cases.geometry",
    "fmha_harness.precision": "fmha_harness.attention.precision",
    "fmha_harness.triage": "fmha_harness.tools.triage",
}
"""The changelog's step for a program of release 0.1.0."""


def upgraded(text):
    for old, new in UPGRADE.items():
        text = text.replace(old, new)
    return text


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
    """The project that the first release's `init` wrote, upgraded, with its runs' files and kernel."""
    restore(project, HERE / "0.1.0/project", HERE / "0.1.0")
    for file in project.path.rglob("*.py"):
        file.write_text(upgraded(file.read_text()))
    (project.path / "waivers.toml").rename(project.path / "waived.toml")  # the plan was made without it
    project.executable("bin/fmha.exe", (HERE / "0.1.0/fmha.sh").read_text())
    return project


@pytest.fixture
def first_surface():
    """What the first release offered to other programs, under today's module paths."""
    return upgraded((HERE / "0.1.0/surface.jsonl").read_text())


@pytest.fixture
def second_release(project):
    restore(project, HERE / "6bb834c")
    return project
