"""`init`, and the command line's errors."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_init_writes_a_project_and_never_overwrites(project):
    assert project.cli("init", "demo").returncode == 0
    assert (project.path / "demo/tests/sweeps/test_debug.py").is_file()
    assert project.cli("init", "demo").returncode == 0
    project.write("other/conftest.py", "# mine")
    refused = project.cli("init", "other")
    assert (refused.returncode, "conftest.py" in refused.stderr) == (2, True)
    assert [path.name for path in (project.path / "other").iterdir()] == ["conftest.py"]


@pytest.mark.parametrize("args", [[], ["nonsense"], ["init"], ["init", "pytest.ini/x"]])
def test_wrong_usage_is_exit_2_in_two_lines(project, args):
    run = project.cli(*args)
    assert run.returncode == 2
    assert 1 <= len(run.stderr.splitlines()) <= 2


def test_outside_a_project_the_carried_rules_serve(tmp_path):
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/unrelated.py").write_text("raise SystemExit('not ours to import')")
    run = subprocess.run([sys.executable, "-m", "fmha_harness", "rules"], cwd=tmp_path, capture_output=True)
    assert b"corner_case_rule" in run.stdout


def test_make_says_what_is_missing():
    run = subprocess.run(["make", "tools", "PYTHON=no-such-python"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode != 0
    assert "install Python 3.10" in run.stdout
