"""`--isolate`: a kernel can reach neither the comparison nor the answer, and the guards still hold."""

import subprocess

import pytest

KERNELS = """
import ctypes, gc, sys
import torch
from fmha_harness import kernel

kept = {}

def good(q, k, v, scale, dropout_p=0.0):
    weights = (q.double() @ k.double().mT * scale).softmax(-1)
    return (torch.nn.functional.dropout(weights, dropout_p) @ v.double()).to(q.dtype)

def patches_the_comparison(q):
    import fmha_harness.oracle.trial as trial

    def lenient(problem, inputs, outputs, wanted, evidence):
        evidence.tested, evidence.decisive = 1, True

    trial.compare = lenient
    return torch.zeros_like(q)

def reads_the_answer(q):
    frame = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("expected"), list):
        frame = frame.f_back
    return frame.f_locals["expected"][0].out.to(q.dtype) if frame else torch.zeros_like(q)

@kernel(refuses=lambda case: case.seq_len == 30 and "not thirty")
def attention(q, k, v, scale, dropout_p=0.0):
    mood = q.shape[2]
    if mood < 20:
        assert not any(name.startswith("fmha_harness.oracle") for name in sys.modules)
    if mood == 3: k.as_strided((1,), (1,), k.storage_offset() - 1).zero_()
    if mood == 4: v[..., 0].zero_()
    if mood == 5: return kept.setdefault(q.data_ptr(), good(q, k, v, scale))
    if mood == 6: raise ValueError("no good")
    if mood == 7: ctypes.string_at(0)
    if mood == 8: return good(q, k, v, scale).float().numpy()
    if mood == 9: return good(q, k, v, scale) + 0 * torch.empty_like(q)
    if mood == 11: return good(q, k, v.detach() * 2 - v, scale)
    if mood == 13: return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
    if mood == 20: return reads_the_answer(q)
    if mood == 21: return patches_the_comparison(q)
    return good(q, k, v, scale, dropout_p)

def fills(q, k, v, out, sm_scale):
    out.copy_(good(q, k, v, sm_scale))
"""
MOODS = {
    "2": "passed",
    "3": "sanitizer",  # a write outside of K
    "4": "sanitizer",  # a write to V
    "5": "mismatch",  # a stale cache
    "6": "error",
    "7": "crash",
    "8": "mismatch",
    "9": "mismatch",  # memory that it never wrote
    "10, backward=True": "passed",
    "11, backward=True": "mismatch",
    "12, dropout_p=0.25": "passed",
    "13": "passed",
    "20": "mismatch",
    "21": "mismatch",
    "30": "skipped",
    "70, probe='far'": "skipped",
}


@pytest.fixture(autouse=True)
def kernels(project):
    project.write("mine.py", KERNELS)


def sweep(project, cases, *options):
    listed = ", ".join(f"FmhaArgs({case}, min_seq_len={case.partition(',')[0]})" for case in cases)
    project.write("test_it.py", f"from fmha_harness import *\ntest_it = Sweep([{listed}])")
    result = project.pytest("test_it.py", *options)
    return result, dict(zip(cases, project.cases(), strict=True))


@pytest.mark.slow
def test_cheats_fail_and_every_other_verdict_is_as_before(project):
    result, found = sweep(project, MOODS, "--fmha-kernel=mine.py:attention", "--fmha-isolate")
    assert {mood: case["outcome"] for mood, case in found.items()} == MOODS
    assert "outside of k" in found["3"]["message"]
    assert "new values in the same tensors" in found["5"]["message"]
    assert found["6"]["message"] == "raised ValueError: no good"
    assert "in attention" in found["6"]["output"]
    assert "SIGSEGV" in found["7"]["message"]
    assert "dV" in found["11, backward=True"]["message"]
    assert found["2"]["path"] != found["13"]["path"]
    assert "calls torch's own attention" in result.stdout.str()
    assert subprocess.run(found["21"]["argv"], capture_output=True).returncode == 1


def test_gradients_flow_through_an_output_that_the_kernel_fills(project):
    run = project.cli("run", "mine.py:fills", "fp16-s9-d16-b1-h2-backward", "--isolate")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "dQ dK dV" in run.stdout


def test_a_binary_is_refused(project):
    check = project.cli("check", project.executable("kernel", "exit 0"), "--isolate")
    assert (check.returncode, "is for Python kernels" in check.stderr) == (2, True)
