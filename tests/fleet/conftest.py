"""Set-up for the tests of plans, reports, waivers and many machines."""

import subprocess

import pytest

# pytester forgets what a test imports, and numpy, which two of these use, can't be imported twice.
from fmha_harness.cli import main, merge, plan, report, rules  # noqa: F401


@pytest.fixture
def quick_cli(project, capsys):
    """As `project.cli`, but in this process. It won't notice a change to a module that it has imported."""

    def run(*args):
        capsys.readouterr()
        return subprocess.CompletedProcess(args, main(list(map(str, args))), *capsys.readouterr())

    return run
