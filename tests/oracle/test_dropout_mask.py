"""Reading a dropout mask off a kernel, and the tests of its randomness."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from in_process import failures
from zoo_backward_kernel import Dropout, training

from fmha_harness import FmhaArgs, kernel
from fmha_harness.oracle.dropout.randomness import check_randomness
from fmha_harness.oracle.dropout.recovery import recover_mask
from fmha_harness.oracle.fault import Evidence, Fault
from fmha_harness.oracle.subject import Subject

CASE = FmhaArgs(seq_len=50, min_seq_len=50, head_dim=16, batch=2, num_head=4, precision="bf16", dropout_p=0.3)


def recovered(function, case):
    subject = Subject(function)
    return recover_mask(subject, subject.problem(case), Evidence())


def test_the_recovered_mask_is_the_kernels(monkeypatch):
    used, factors = [], Dropout.factors
    monkeypatch.setattr(Dropout, "factors", lambda *args: used.append(factors(*args)) or used[-1])
    features = {"causal": True, "alibi_non_causal": True, "sinks": True, "mask_pattern": "random"}
    [(mask, _)] = recovered(
        training("takes_a_seed", layout="bshd"), CASE._replace(num_kv_heads=2, **features)
    )
    assert torch.equal(mask, (used[0] > 0).tril())


def test_a_kernel_that_ignores_dropout_p_fails():
    correct = training()

    @kernel(devices="cpu")
    def attention(q, k, v, dropout_p):
        return correct(q, k, v, 0.25)

    with pytest.raises(Fault, match="it dropped 0 of 20000 weights"):
        recovered(attention, CASE)


def test_the_probe_that_a_finding_names_can_be_asked_for():
    [(_, answer)] = failures(training("heads_share_a_mask"), [CASE._replace(probe="dropout")])
    assert "dropout, on the inputs of the probe dropout" in answer.stdout


def test_sequences_of_a_packed_batch_must_not_share_a_mask():
    correct = training()

    def attention(q, k, v, cu_seqlens_q, cu_seqlens_kv, dropout_p, dropout_seed):
        outs = []
        for one in zip(*(t.split(cu_seqlens_q.diff().tolist()) for t in (q, k, v)), strict=True):
            q, k, v = (t.transpose(0, 1)[None].float() for t in one)
            keep = torch.rand(4, 50, 50, generator=torch.Generator().manual_seed(dropout_seed)) > dropout_p
            weights = correct(q, k, torch.eye(k.shape[2]).expand(1, 4, -1, -1), 0.25)
            outs.append((weights * keep[:, : q.shape[2], : k.shape[2]] @ v)[0].transpose(0, 1))
        return (torch.cat(outs) / (1 - dropout_p)).bfloat16()

    with pytest.raises(Fault, match=r"shifted by sequence \+1, it has a correlation of (1|0\.9)"):
        recovered(attention, CASE._replace(q_lens=(50, 47), kv_lens=(50, 47)))


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 2, 1, 9), (2, 3, 40, 70)])
def test_fair_masks_pass(shape, rate):
    problem = Subject(training()).problem(CASE._replace(num_head=shape[1], dropout_p=rate))
    generator, visible = torch.Generator().manual_seed(0), torch.ones(shape[2:], dtype=torch.bool).tril(30)
    for _ in range(20):
        evidence, kept = Evidence(), (torch.rand(shape, generator=generator) >= rate) & visible
        check_randomness(problem, [kept], [visible], evidence)
        assert evidence.dropped == (int((~kept & visible).sum()), int(visible.expand(shape).sum()))


def test_judging_masks_leaves_the_heap_intact():
    """In a process of its own, since an overrun aborts a later call. torch's FFT overran on these shapes."""
    source = f"""
import torch
from zoo_backward_kernel import training
from fmha_harness import FmhaArgs
from fmha_harness.oracle.dropout.randomness import check_randomness
from fmha_harness.oracle.fault import Evidence
from fmha_harness.oracle.subject import Subject
torch.manual_seed(0)
for shape in [(1, 24, 40, 40), (1, 4, 924, 25)] * 10:
    case = FmhaArgs.from_id({CASE.id!r})._replace(num_head=shape[1], num_kv_heads=None, dropout_p=0.5)
    masks = [torch.rand(shape) >= 0.5], [torch.ones(shape[2:], dtype=torch.bool)]
    check_randomness(Subject(training()).problem(case), *masks, Evidence())
"""
    ended = subprocess.run([sys.executable, "-c", source], cwd=Path(__file__).parent, capture_output=True)
    assert ended.returncode == 0, ended.stderr
