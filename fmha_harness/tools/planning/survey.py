"""Shows a visitor every decision in a scope. pytest finds the tests, so a plan sees what a run would."""

from __future__ import annotations

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from fmha_harness.errors import SetupError
from fmha_harness.running.runner import Runner
from fmha_harness.tools.planning.scope import Scope, Visitor


class Survey(NamedTuple):
    runner: Runner
    notices: list[str]
    accepted: list[str]
    """The rules that the project excuses from the audit."""


def survey(scope: Scope, visitor: Visitor) -> Survey:
    import pytest  # the other commands start faster without it

    from fmha_harness.plugin.planning import Planning

    planning, complaints, cwd = Planning(scope, visitor), io.StringIO(), os.getcwd()
    options = [
        "-p",
        "fmha_harness.plugin",
        "-p",
        "no:cacheprovider",
        "--assert=plain",
        "--capture=no",
        "--tb=no",
    ]
    os.chdir(scope.root)
    try:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(complaints):
            code = pytest.main([*options, "-m", scope.marks, *scope.paths], plugins=[planning])
    finally:
        os.chdir(cwd)
    if planning.errors:
        raise SetupError(planning.errors[0])
    if code == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise SetupError(f"no sweep or kernel test is selected in {scope.root}; check -m and the paths")
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        cause = " ".join(complaints.getvalue().split()).removeprefix("ERROR: ")[-500:]
        raise SetupError(f"pytest can't collect the sweeps: {cause or 'run `pytest --dry-run` to see why'}")
    return Survey(planning.runner, list(dict.fromkeys(planning.notices)), planning.accepted)
