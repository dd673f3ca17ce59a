"""The LSE's gradient, a backward function of its own, and results that are merged from parts."""

import pytest
import torch
import zoo_partials
from in_process import failures

from fmha_harness import FmhaArgs, HarnessError, kernel
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal
from fmha_harness.diagnosis.diagnose import diagnose
from fmha_harness.kernels.worker.paired import with_backward
from fmha_harness.oracle.subject import Subject

CASE = FmhaArgs(
    seq_len=70,
    min_seq_len=70,
    seq_len_q=23,
    head_dim=16,
    batch=2,
    num_head=4,
    num_kv_heads=2,
    precision="bf16",
    causal=True,
    probe="noise",
)
TRAINING = CASE._replace(backward=True, save_softmax=True)


def messages(function, *cases):
    return [answer.reading.message for _, answer in failures(with_backward(function), cases, hint=False)]


@pytest.mark.parametrize("name", zoo_partials.CORRECT)
@pytest.mark.parametrize("precision", ["fp16_fp32", "bf16"])
def test_a_correct_kernel_passes_every_probe(name, precision):
    case = TRAINING._replace(
        precision=precision, probe=None, save_softmax=name != "cascade", sinks=name == "cascade"
    )
    assert messages(zoo_partials.CORRECT[name], case) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dlse_ignored", "gradient is ignored; if that is meant, declare @kernel(differentiable_lse=False)"),
        ("dlse_negated", "the LSE's gradient has the wrong sign"),
        ("dlse_in_base_2", "off by a factor of log(2)"),
        ("dlse_of_first_head", "dQ at sequence"),
        ("mask_forgotten", "dQ at sequence"),
    ],
)
def test_a_wrong_backward_function_is_caught(name, words):
    [message] = messages(zoo_partials.FAULTS[name], TRAINING)
    assert words in message


def test_the_allowance_does_not_excuse_a_ring_that_drops_the_gradients_of_its_shares():
    assert messages(zoo_partials.ring_without_dlse, TRAINING._replace(save_softmax=False))


def test_an_lse_gets_no_gradient_if_it_is_declared_constant():
    assert messages(zoo_partials.dlse_ignored, TRAINING._replace(assume=("constant_lse",))) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("base_2_merged_as_base_e", "LSEs are in base 2, but are merged as natural logs"),
        ("empty_part_is_plus_inf", "the merge meets that part's LSE as +inf"),
        ("sink_counted_twice", "the sink is counted 2 times"),
    ],
)
def test_a_mistake_of_a_merge_gets_its_name(name, words):
    case = CASE._replace(sinks="sink" in name, seq_len_q=70 if "empty" in name else 23, probe=None)
    assert words in diagnose(Subject(zoo_partials.FAULTS[name]), case)["lines"][0]


def forward(q, k, v, scale, causal=False, return_lse=False):
    out, lse = zoo_partials.part_forward(q, k, v, scale, causal)
    return (out, lse) if return_lse else out


def declare(backward):
    return kernel(backward=backward)(
        lambda q, k, v, scale, causal=False, return_lse=False: forward(q, k, v, scale, causal, return_lse)
    )


def test_a_backward_function_gets_the_lse_though_the_case_does_not_ask_for_it():
    def backward(g, a, b, c, o, sums, **features):
        return zoo_partials.part_backward(g, a, b, c, o, sums, **features)

    assert messages(declare(backward), TRAINING, TRAINING._replace(save_softmax=False), CASE) == []


def test_a_feature_that_the_backward_function_lacks_is_skipped_with_gradients():
    claims = declaration_of(declare(lambda do, q, k, v, out, lse, scale: None)).claims
    assert refusal(TRAINING, claims) == "its backward function has no parameter named causal"
    assert refusal(CASE, claims) is refusal(TRAINING._replace(causal=False), claims) is None


def test_gradients_of_another_shape_are_not_summed_in_silence():
    def backward(do, q, k, v, out, lse, scale, causal):
        return q, q, q

    [message] = messages(declare(backward), TRAINING._replace(seq_len_q=None, num_kv_heads=1))
    assert "must return dq, dk and dv, of shapes" in message


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        (torch.ones(1), "backward must be a function"),
        (lambda do, q, k, v: None, "must begin with the parameters do, q, k, v, out, lse"),
        (lambda do, q, k, v, out, lse, casual: None, "needs 'casual'.* did you mean 'causal'"),
    ],
)
def test_a_malformed_backward_function_is_named(backward, words):
    with pytest.raises(HarnessError, match=words):
        declaration_of(declare(backward))


@pytest.mark.parametrize("options", [[], ["--isolate"]])
def test_a_pair_of_functions_is_joined_in_the_kernels_process(project, options):
    run = project.cli("run", *options, f"{zoo_partials.__file__}:dlse_negated", *TRAINING.to_flags())
    assert (run.returncode, "gradient has the wrong sign" in run.stdout + run.stderr) == (1, True)
