"""Recipes and accelerators through the front doors."""

import json

import pytest

from fmha_harness.devices.catalogue import find_device
from fmha_harness.devices.device import GIB

PLAIN, TENSOR, BLOCK, MX = (
    "bf16_mixed",
    "bf16_with_fp8_mixed",
    "bf16_with_fp8_subchannel_scaling_mixed",
    "bf16_with_mxfp8_mixed",
)


def test_plan_shows_recipes_against_devices(project):
    plan = project.cli("plan", "-m", "recipes", "--gpu", "all,accelerators", "--format", "json")
    gpus = json.loads(plan.stdout)["gpus"]

    def running(recipe):
        sweep = f"tests/sweeps/test_recipes.py::test_{recipe}"
        return {name for name, gpu in gpus.items() if gpu["sweeps"][sweep]["run"]}

    assert running(MX) == {"sm100", "sm103", "sm107", "sm110"}
    assert running(BLOCK) == running(MX) | {"sm90", "sm120", "sm121"}
    assert running(TENSOR) == running(BLOCK) | {
        "sm89",
        "Gaudi 2",
        "Gaudi 3",
        "Inferentia2",
        "Trainium",
        "MI300X",
        "MI355X",
    }
    assert running("hif8") == {"Ascend"}
    assert running(PLAIN) - running("fp16_mixed") == {"TPU v4", "TPU v5e", "TPU v5p"}
    assert {"sm75", "Intel NPU", "Qualcomm AI 100"} <= running("fp16_mixed") - running(PLAIN)


@pytest.mark.slow
def test_a_recipe_applies_to_every_case_and_its_own_error_is_reported_apart(project):
    project.write("test_it.py", "from fmha_harness import *\ntest_it = Sweep(grid(seq_len=40))")
    options = ["test_it.py", "--fmha-kernel=emulated", "--fmha-recipe=FP16-with-MXFP8-mixed"]
    project.pytest(*options).assert_outcomes(passed=1)
    [case] = project.cases()
    assert case["id"].startswith("e4m3-s40-d64-b1-h1-out_fp16-")
    assert 0.01 < case["metrics"]["recipe_error"] < 0.1
    assert case["metrics"]["margin"] < 1
    project.pytest(*options, "--mock-gpu=RTX 5090").stdout.fnmatch_lines(
        ["device_precision_rule *no mxfp8 scaling"]
    )


def test_a_binary_takes_only_the_16_bit_recipes(project):
    project.use_bundled_kernel()
    selection = ["tests/sweeps/test_debug.py::test_default"]
    project.pytest(*selection, f"--fmha-recipe={PLAIN}").assert_outcomes(passed=1)
    assert "-bf16" in project.cases()[0]["argv"]
    project.pytest(*selection, f"--fmha-recipe={TENSOR}").assert_outcomes(skipped=1)
    assert "did you mean" in project.pytest("--fmha-recipe=bf16_mix").stderr.str()


def test_the_memory_rule_uses_an_accelerators_size(project):
    project.write(
        "test_it.py", "from fmha_harness import *\ntest_it = Sweep([FmhaArgs(8192, 1, 128, 128, 64, 'bf16')])"
    )
    for device, outcome in (("TPU v5e", "skipped"), ("gaudi3", "dry_run")):
        project.pytest("test_it.py", "--dry-run", f"--mock-gpu={device}")
        assert project.outcomes() == {"test_it": outcome}


@pytest.mark.slow
def test_a_device_that_torch_lacks_is_a_set_up_error(project):
    check = project.cli("check", "emulated", "--device", "hpu")
    assert (check.returncode, "needs hpu" in check.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "gib", "has"), [("trainium", 16, "fp8"), ("tpu-v5e", 16, "int4"), ("Gaudi2", 96, "fp8")]
)
def test_the_catalogue_follows_the_vendors(name, gib, has):
    device = find_device(name)
    assert (device.memory, has in device.precisions, device.preferred) == (gib * GIB, True, "bf16")
