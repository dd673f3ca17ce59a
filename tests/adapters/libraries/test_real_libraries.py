"""The adapters on the libraries themselves. `make test-adapters` installs those, and runs this."""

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


@pytest.mark.parametrize(("adapter", "step"), [("jax", 14), ("torch-flex", 20)])
def test_a_share_of_the_smoke_tier_is_green(project, adapter, step):
    assert len(passed_in_a_share(project, adapter, step)) > 15


@each_reproducer(gpu=False)
def test_the_manuals_reproducers_show_their_faults(source):
    assert_shows_its_fault(source)
