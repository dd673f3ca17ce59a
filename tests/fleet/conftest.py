"""Set-up for the tests of plans, reports, waivers and many machines."""

import subprocess

import pytest

from fmha_harness.cli import main


@pytest.fixture
def quick_cli(project, capsys):
    """As `project.cli`, but in this process. It won't notice a change to a module that it has imported."""

    def run(*args):
        capsys.readouterr()
        return subprocess.CompletedProcess(args, main(list(map(str, args))), *capsys.readouterr())

    return run
