"""What a newcomer is told after a wrong turn."""

import shutil
import subprocess

import pytest

PLAIN = "def attention(q, k, v):\n    return q"


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_missing_binary_is_not_taken_for_the_bundled_one(project, command):
    result = project.cli(command, "./nope.exe")
    assert result.returncode == 2
    assert "nope.exe does not exist; build it, or mend the path" in result.stderr


def test_help_lists_the_flags(project):
    project.use_bundled_kernel()
    binary = subprocess.run(["bin/fmha.exe", "--help"], capture_output=True, text=True)
    for result in (binary, project.cli("run", "torch-sdpa", "--help")):
        assert result.returncode == 0
        assert "-paged-kv" in result.stdout


def test_shrink_does_not_advise_turning_off_what_a_kernel_lacks(project):
    project.write("mine.py", PLAIN)
    assert "drop that from the flags" in project.cli("shrink", "mine.py:attention", "-causal-mask").stderr


def test_a_long_traceback_keeps_both_ends(project):
    project.write("mine.py", PLAIN.replace("return q", "raise KeyError('x' * 50000 + ' the end')"))
    errors = project.cli("run", "mine.py:attention", "-b", 1, "-s", 1).stderr
    assert "mine.py" in errors
    assert errors.endswith("the end'\n")
    assert len(errors) < 10000


def test_an_audit_of_one_sweep_says_that_it_is_partial(project):
    result = project.cli("rules", "audit", "-m", "debug", "--gpu", "sm80")
    assert "only some sweeps, GPUs or build gates" in result.stderr


def test_check_says_when_a_stray_rules_folder_replaces_the_usual_rules(project):
    (project.path / "conftest.py").unlink()
    shutil.rmtree(project.path / "rules")
    project.executable("mine.exe", "exit 1")
    assert "rules: " not in project.cli("check", "./mine.exe", "-x", "--no-shrink").stdout
    project.write("rules/mine.py", "import fmha_harness")
    assert (
        "rules:      only those in ./rules" in project.cli("check", "./mine.exe", "-x", "--no-shrink").stdout
    )


def test_help_does_not_wait_for_torch(project, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = {line.split()[-1] for line in project.cli("--help").stderr.splitlines()}
    assert "fmha_harness.cli" in imported
    assert "torch" not in imported
