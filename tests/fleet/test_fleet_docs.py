"""The examples in the pages on planning and waivers work."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


def test_the_plan_on_the_page_is_what_the_command_prints(project):
    command, _, output = block("planning.md", "console").partition("\n")
    assert project.cli(*shlex.split(command)[2:]).stdout == output


def test_the_waiver_on_the_page_applies(project):
    project.write("waivers.toml", block("rules.md", "toml"))
    run = project.cli("plan", "-m", "debug", "--gpu=L4", "--explain=bf16-s4096-d64-b1-h1-causal")
    assert "=> runs, and must fail as long_causal_bf16 says" in run.stdout


@pytest.mark.toolchain
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, which .ci/run installs")
def test_the_workflow_passes_actionlint():
    def lint(workflow):
        return subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)

    workflow = block("planning.md", "yaml")
    assert (lint(workflow).returncode, lint(workflow).stdout) == (0, "")
    assert lint(workflow.replace("runs-on", "run-on")).returncode == 1
