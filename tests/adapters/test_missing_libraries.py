"""An adapter whose library is missing says how to get it."""

import re
import sys
from pathlib import Path

import pytest
import tomli

from fmha_harness.errors import SetupError
from fmha_harness.kernels.worker.loader import load

EXTRAS = tomli.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
    "optional-dependencies"
]


def complaint(monkeypatch, adapter, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"fmha_harness.adapters.{adapter.replace('-', '_')}", raising=False)
    with pytest.raises(SetupError, match=f"{module} is missing; ") as raised:
        load(adapter, Path.cwd())
    return str(raised.value)


@pytest.mark.parametrize(
    ("adapter", "module"),
    [
        ("onnxruntime", "onnxruntime"),
        ("jax", "jax"),
        ("triton-flash", "triton"),
        ("flashinfer", "flashinfer"),
    ],
)
def test_the_extra_that_it_names_installs_the_library(monkeypatch, adapter, module):
    [extra] = re.findall(r"extra \[(.*)\]", complaint(monkeypatch, adapter, module))
    assert any(requirement.startswith(module) for requirement in EXTRAS[extra])


@pytest.mark.parametrize(
    ("adapter", "module", "fix"),
    [
        ("flash-attn2", "flash_attn", "--no-build-isolation"),
        ("flash-attn3", "flash_attn_interface", "hopper"),
    ],
)
def test_a_library_without_an_extra_has_its_own_advice(monkeypatch, adapter, module, fix):
    assert fix in complaint(monkeypatch, adapter, module)


@pytest.mark.slow
def test_check_stops_with_one_line_and_a_dry_run_goes_on(project):
    project.write("jax.py", "raise ModuleNotFoundError(name='jax')")
    result = project.cli("check", "jax")
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1
    assert "[jax]" in result.stderr
    assert project.pytest("--dry-run", "--mock-gpu=sm80", "--fmha-kernel=jax", "-m", "debug").ret == 0
