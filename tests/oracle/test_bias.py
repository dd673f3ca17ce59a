"""`bias`: a kernel in plain torch passes, and each quiet fault in it is caught, and named where it can be."""

import math
import sys

import pytest
import torch
from in_process import failures

from fmha_harness import FmhaArgs, kernel


def biased(fault=None):
    @kernel(devices="cpu", precisions=("fp16_fp32", "bf16", "fp32"))
    def attention(q, k, v, scale, bias=None, causal=False, softcap=None):
        k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
        scores = q.float() @ k.mT * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        if bias is not None:
            scores = scores + FAULTS.get(fault, lambda b, _: b)(bias, scale).float()
        if causal:
            visible = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[2] - q.shape[2])
            scores = scores.masked_fill(~visible, -math.inf)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        return (scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v).to(q.dtype)

    return attention


def as_if_dense(bias, _):
    strides = torch.empty(bias.shape, device="meta").stride()
    room = bias.untyped_storage().nbytes() // bias.element_size() - bias.storage_offset()
    return (
        bias.as_strided(bias.shape, strides).nan_to_num(0, None, -math.inf) if room >= bias.numel() else bias
    )


FAULTS = {
    "scaled": lambda bias, scale: bias * scale,
    "of_first_head": lambda bias, _: bias[:, :1],
    "clamped": lambda bias, _: bias.clamp(min=-1e4),
    "ignores_zero_strides": as_if_dense,
    "half_the_gradient": lambda bias, _: (bias + bias.detach()) / 2,
    "no_gradient_for_last_key": lambda bias, _: torch.cat([bias[..., :-1], bias[..., -1:].detach()], -1),
}


def cases(**fields):
    shape = {"seq_len": 70, "seq_len_q": 9, "head_dim": 16, "batch": 2, "num_head": 4, "num_kv_heads": 2}
    return [
        FmhaArgs(**shape, min_seq_len=70, bias=form, precision=precision, **fields)
        for form, precision in [
            ("full", "bf16"),
            ("heads", "fp32"),
            ("keys", "bf16"),
            ("hiding", "fp16_fp32"),
        ]
    ]


@pytest.mark.parametrize("fields", [{}, {"backward": True}, {"backward": True, "causal": True, "softcap": 2}])
def test_a_correct_kernel_passes(fields):
    assert [(case.id, answer.stdout) for case, answer in failures(biased(), cases(**fields))] == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    _, answer = next(failures(biased(fault), cases(backward="gradient" in fault)))
    assert ("dBias at" if "gradient" in fault else "output at") in answer.stdout


def test_a_bias_that_is_added_too_early_is_named(project):
    project.write(
        "mine.py",
        f"import sys\nsys.path[:0] = {sys.path!r}\nfrom test_bias import biased\nf = biased('scaled')",
    )
    result = project.cli("run", "mine.py:f", *cases()[0].to_flags())
    assert "cause: the bias is added before the scale" in result.stdout + result.stderr
