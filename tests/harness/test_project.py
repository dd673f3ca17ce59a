"""`init`, the command line's errors, and installation from a wheel and from git."""

import os
import shutil
import subprocess
import sys
import zipfile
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


@pytest.mark.toolchain
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_makes_a_working_project(tmp_path, source):
    def run(command, cwd=tmp_path):
        env = {**os.environ, "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "FMHA_CUDA": "0"}
        done = subprocess.run(command, shell=True, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".venv*", ".git", "bin", ".*_cache"))
    run(f"{sys.executable} -m venv env")
    if source == "wheel":
        run(f"{sys.executable} -m build --outdir dist copy")
        [wheel] = tmp_path.glob("dist/*-py3-none-any.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
        assert tops == {"fmha_harness"}
        run(f"pip install -q {wheel}")
    else:
        run(
            "git init -q && git add . && git -c user.name=test -c user.email=test@example.com commit -qm all",
            copy,
        )
        run(f"pip install -q git+file://{copy}")
    shutil.rmtree(copy)
    assert "2 passed" in run("fmha-harness init demo && cd demo && fmha-harness build && pytest -m debug")
