"""The smoke tier on the simulated GPU: it catches each planted fault at its line, and passes the right kernels."""

import re
import shlex
from pathlib import Path

import pytest
import zoo_triton

ZOO = Path(zoo_triton.__file__)
LINES = {
    name: number
    for number, line in enumerate(ZOO.read_text().splitlines(), 1)
    for names in re.findall(r"[^`]# <- ([\w ]+)", line)
    for name in names.split()
}


def check(project, name, *options):
    return project.cli("check", f"{ZOO}:{name}", "--report", "report.jsonl", *options)


def first_failure(project, name):
    result = check(project, name, "-x", "--no-shrink")
    assert result.returncode == 1, result.stdout + result.stderr
    return project.cases()[-1]


@pytest.mark.parametrize("name", zoo_triton.OF_MEMORY)
def test_a_fault_of_memory_is_reported_at_its_line(project, name):
    failure = first_failure(project, name)
    assert failure["outcome"] == "sanitizer", failure["message"]
    assert re.match(rf"probe \w+: zoo_triton.py:{LINES[name]}\b.* program \(.*`\w+` \(", failure["message"])


@pytest.mark.parametrize("name", ["empty_split_writes_nothing", "lacks_reset_to_zero"])
def test_fresh_memory_holds_nan_and_tuning_runs_the_kernel_twice(project, name):
    assert first_failure(project, name)["outcome"] == "mismatch"


@pytest.mark.parametrize(
    ("name", "tiles"),
    [
        ("causal_end_assumes_square_tiles", "ROWS=64,KEYS=32"),
        ("grid_ignores_the_configuration", "ROWS=32,KEYS=32"),
    ],
)
def test_a_fault_of_one_configuration_is_named_in_its_reproducer(project, name, tiles):
    failure = first_failure(project, name)
    assert failure["outcome"] == "mismatch"
    assert f"-x-autotune prefill:{tiles},num_warps=4,num_stages=2" in shlex.join(failure["argv"])
    flags = failure["argv"][failure["argv"].index("run") :]
    assert project.cli(*flags).returncode == 1
    assert project.cli(*flags[:-2]).returncode == 0


@pytest.mark.parametrize("name", zoo_triton.CORRECT)
def test_a_correct_kernel_passes(project, name):
    result = check(project, name, "-v")
    assert result.returncode == 0, result.stdout + result.stderr
    assert ("autotune: 3 of 3 configurations had a passed case" in result.stdout) == (name == "autotuned")
