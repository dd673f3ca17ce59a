"""The adapters on the libraries themselves. `make test-adapters` installs those, and runs this."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from reproducers import assert_shows_its_fault, each_reproducer

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.skipif(
    not any(map(find_spec, ("onnxruntime", "jax", "triton"))), reason="run `make test-adapters`"
)


def passed_in_a_share(project, adapter, step):
    """One of so many shards of the adapter's smoke tier, where the whole would take too long."""
    result = project.cli("check", adapter, "--shard", f"1/{step}", "--report", "report.jsonl")
    assert result.returncode == 0, result.stdout + result.stderr
    return [case["id"] for case in project.cases() if case["outcome"] == "passed"]


def test_compiled_flex_attention(project):
    flags = "-x-fp32 -b 2 -h 4 -gqa 2 -s 200 -s-q 70 -separate-q-k-v -x-window 17,40 -x-alibi -x-probe noise"
    result = project.cli("run", "torch-flex-compiled", *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr
    assert "SUCCESS" in result.stdout
    assert "without torch.compile" not in result.stderr


@pytest.mark.parametrize("adapter", ["onnxruntime", "onnxruntime-gqa"])
def test_the_smoke_tier_is_green_in_both_precisions(project, adapter):
    passed = passed_in_a_share(project, adapter, 1)
    assert len(passed) > 100
    assert {name.partition("-")[0] for name in passed} == {"fp32", "fp16_fp32"}


@pytest.mark.parametrize(
    ("adapter", "scale"), [("onnxruntime", "0"), ("onnxruntime", "-0.125"), ("onnxruntime-gqa", "0")]
)
def test_a_scale_that_the_library_does_not_take_is_refused(project, adapter, scale):
    result = project.cli("run", adapter, *f"-x-fp32 -s 65 -d 64 -causal-mask -scale-bmm1 {scale}".split())
    assert "Unsupported config" in result.stdout + result.stderr


@pytest.mark.parametrize(("adapter", "step"), [("jax", 14), ("torch-flex", 20), ("triton-flash", 8)])
def test_a_share_of_the_smoke_tier_is_green(project, adapter, step):
    assert len(passed_in_a_share(project, adapter, step)) > 15


def test_a_fault_planted_in_the_triton_example_is_found(project):
    source = (ROOT / "fmha_harness/adapters/triton_flash.py").read_text()
    project.write("mine.py", source.replace("total * decay +", "total +"))
    flags = "-x-fp32 -b 1 -h 1 -s 600 -s-q 2 -separate-q-k-v"
    result = project.cli("run", "mine.py:attention", *flags.split())
    assert result.returncode == 1
    assert "FAILED" in result.stdout


def test_the_triton_example_compiles_for_a_gpu():
    script = Path(__file__).with_name("compile_for_sm80.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "mma.sync" in result.stdout


@each_reproducer(gpu=False)
def test_the_manuals_reproducers_show_their_faults(source):
    assert_shows_its_fault(source)
