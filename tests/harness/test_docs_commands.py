"""The manual's shell examples. Those that show output are run; the rest are parsed or collected."""

import os
import re
import shlex
import sysconfig
from pathlib import Path

import pytest

from fmha_harness.cli import _parser

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SESSIONS = [
    pytest.param(page, *found, id=page)
    for page, text in PAGES.items()
    for found in re.findall(r"```console\n\$ fmha-harness (.*?)\n(.*?)```", text, re.S)
]


def commands(program, pages=PAGES):
    blocks = (re.findall(r"```sh\n(.*?)```|\n\n((?:    [^\n]+\n)+)", PAGES[page], re.S) for page in pages)
    lines = (line.strip() for found in blocks for block in found for line in "".join(block).splitlines())
    wanted = (re.split(r" (?:>|&&|#) ", line)[0].strip() for line in lines if line.startswith(f"{program} "))
    return list(dict.fromkeys(wanted))


@pytest.mark.parametrize(("page", "command", "shown"), SESSIONS)
def test_a_command_prints_what_is_shown(project, monkeypatch, page, command, shown):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)  # as if activated
    for source in re.findall(r"```python\n(.*?)```", PAGES[page], re.S)[:1]:
        project.write("my.py", source)
    printed = " ".join(project.cli(*shlex.split(command)).stdout.split())
    # The oracle's random numbers depend on torch's release and on the CPU.
    for part in re.split(r"\.\.\.|\n(?=\S)|-?0\.\d+", shown):
        assert " ".join(part.split()) in printed


@pytest.mark.parametrize("command", commands("fmha-harness"))
def test_a_command_has_valid_options(command):
    assert _parser().parse_args(shlex.split(command)[1:]).execute


@pytest.mark.parametrize(
    "command", commands("pytest", sorted(PAGES.keys() - {"fleets.md"}))
)  # tests/fleet runs those
@pytest.mark.slow
def test_a_pytest_command_selects_tests(project, command):
    project.use_bundled_kernel()
    command = re.sub(r"--fmha-kernel=(/?path\S+|KERNEL|my\.py\S+)", "--fmha-kernel=bin/fmha.exe", command)
    result = project.pytester.runpytest_subprocess(*shlex.split(command)[1:], "--collect-only", "-qq")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["tests/sweeps/test_*.py: *"])
