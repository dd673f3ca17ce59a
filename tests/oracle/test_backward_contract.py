"""What a backward case asks of a kernel, in process and through the command line."""

from pathlib import Path

import pytest
import torch
from in_process import failures, tier
from zoo_backward_kernel import training

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters import torch_sdpa
from fmha_harness.contract.claims import Claims
from fmha_harness.contract.limits import refusal
from fmha_harness.errors import HarnessError
from fmha_harness.oracle.examine import examine
from fmha_harness.oracle.subject import Subject
from fmha_harness.results.outcome import Outcome

CASE = FmhaArgs(seq_len=20, min_seq_len=20, head_dim=16, batch=1, num_head=2, precision="bf16", backward=True)
NO_KEYS = CASE._replace(seq_len=0, min_seq_len=0, seq_len_q=3, layout="separate_q_k_v")


def eager(q, k, v):
    return ((q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1).to(q.dtype).float() @ v.float()).to(
        q.dtype
    )


@pytest.mark.parametrize("case", [CASE, NO_KEYS, CASE._replace(probe="shift_up")], ids=lambda case: case.id)
def test_an_output_without_grad_fn_never_passes(case):
    def attention(q, k, v):
        return eager(q, k, v).detach()

    assert not list(failures(attention, [case._replace(backward=False)]))
    [(_, answer)] = failures(attention, [case])
    assert answer.outcome is Outcome.UNSUPPORTED
    assert "no grad_fn" in answer.stderr
    assert "differentiable=False" in answer.stderr


def test_a_detached_input_is_named():
    [(_, answer)] = failures(lambda q, k, v: eager(q, k.detach(), v), [CASE])
    assert "gives no gradient for k" in answer.stdout


def test_an_empty_member_of_a_batch_may_skip_autograd():
    def attention(q, k, v):
        return eager(q, k, v) if k.shape[2] else torch.zeros_like(q)

    assert not list(failures(attention, [CASE._replace(batch=2, q_lens=(20, 3), kv_lens=(20, 0))]))


def test_a_kernel_that_only_fills_out_is_differentiated_through_it():
    def attention(q, k, v, out):
        out.copy_(eager(q, k, v))

    subject = Subject(attention)
    result = examine(subject, subject.problem(CASE))
    assert (result.fault, result.evidence.gradients) == (None, ["dQ", "dK", "dV"])


def test_an_exception_in_the_backward_pass_is_the_kernels():
    def attention(q, k, v):
        out = eager(q, k, v)
        out.register_hook(lambda _: 1 // 0)
        return out

    [(_, answer)] = failures(attention, [CASE])
    assert answer.outcome is Outcome.ERROR
    assert answer.stderr.startswith("raised ZeroDivisionError")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"precision": "e4m3"}, "quantized inputs have no gradients"),
        ({"kv_precision": "int8"}, "quantized inputs have no gradients"),
        ({"layout": "paged_kv"}, "a paged cache has no gradients"),
        ({"precision": "e4m3", "backward": False, "dropout_p": 0.1}, "no dropout for quantized inputs"),
    ],
)
def test_what_has_no_gradients_is_refused(fields, reason):
    claims = Claims(
        features=("q_scale", "k_scale", "v_scale", "dropout_p"),
        layouts=("bhsd", "paged"),
        precisions=("bf16", "e4m3"),
        kv_precisions=("int8",),
    )
    case = CASE._replace(**fields)
    assert reason in refusal(case, claims)
    assert refusal(case._replace(backward=False, dropout_p=None), claims) is None


def test_a_gradient_tile_must_be_a_size():
    with pytest.raises(HarnessError, match="gradient_tile must be whole numbers above 0"):
        kernel(gradient_tile=0)


def test_most_of_a_tier_is_without_dropout():
    cases = tier("smoke", Subject(training()).claims)
    assert sum(not case.dropout_p for case in cases) > len(cases) * 2 / 3
    assert {0.1, 0.5, 0.9} <= {case.dropout_p for case in cases}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="seen in 2.13")
def test_torchs_cpu_flash_needs_its_declared_tile():
    @kernel(precisions="fp16_fp32", devices="cpu")
    def undeclared(q, k, v):
        return torch_sdpa.flash(q, k, v, q.shape[-1] ** -0.5)

    case = CASE._replace(seq_len_q=40000, layout="separate_q_k_v", num_head=1, precision="fp16_fp32")
    case = case._replace(probe="same_sign", force_cpu=True)
    [(_, answer)] = failures(undeclared, [case])
    assert "dv, on the inputs of the probe same_sign" in answer.stdout
    assert not list(failures(torch_sdpa.flash, [case]))


@pytest.mark.slow
def test_check_backward_finds_a_fault_and_prints_a_command_for_it(project):
    name = f"{Path(__file__).with_name('zoo_backward.py')}:dk_not_scaled"
    result = project.cli("check", name, "--backward", "-x", "--report", "report.jsonl")
    assert result.returncode == 1, result.stderr
    assert "dK at sequence" in result.stdout
    [line] = project.cases()
    assert line["outcome"] == "mismatch"
    assert "-x-backward" in line["argv"]
