"""The search aims at the comparisons that the simulated GPU has seen go only one way."""

from pathlib import Path

import pytest

import fmha_harness

EXAMPLE = (Path(fmha_harness.__file__).parent / "adapters/triton_flash.py").read_text()
NARROW = EXAMPLE.replace(
    'precisions=("fp16_fp32", "bf16", "fp32"),', 'precisions="bf16", head_dims=[16], heads=[1],'
)
NARROW = NARROW.replace(
    "max(case.head_dim, case.head_dim_v or 0) > 256",
    "max(case.seq_len, case.seq_len_q or 0) > 1500 or case.batch > 2",
)
FAULTS = {
    "two sizes in the kernel": (
        "    places = ",
        "    if (keys == 1213) & (queries == 157):\n        total *= 2\n    places = ",
    ),
    "a size in its launcher": (
        "    return (out, lse) if",
        "    if keys == 1213:\n        _halve[(1,)](out)\n    return (out, lse) if",
    ),
}
HALVE = "\n\n@triton.jit\ndef _halve(out):\n    tl.store(out, tl.load(out) / 2 + 1)\n"


@pytest.mark.parametrize("name", FAULTS)
def test_smoke_finds_a_path_behind(project, name):
    project.write("mine.py", NARROW.replace(*FAULTS[name]) + HALVE * ("launcher" in name))
    result = project.cli("check", "mine.py:attention", "-x", "--no-shrink", "--report", "report.jsonl")
    assert result.returncode == 1, result.stdout + result.stderr
    assert "-s1213-" in project.cases()[-1]["id"]
