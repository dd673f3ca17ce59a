"""The features of serving kernels, on a few cases each. benchmarks/zoo_score.py gives them whole tiers."""

from itertools import cycle

import pytest
import zoo_serving
from in_process import failures, tier_of

from fmha_harness import FmhaArgs, HarnessError, check_kernel, kernel
from fmha_harness.attention.features import FEATURES
from fmha_harness.cases.geometry import flops
from fmha_harness.contract.claims import declaration_of
from fmha_harness.contract.limits import refusal

SHAPES = [
    {"q_lens": (18, 2, 18), "kv_lens": (70, 300, 141), "seq_len_q": 18, "seq_len": 300},
    {"kv_lens": (70, 411, 9), "seq_len_q": 2, "seq_len": 411},
    {"kv_lens": (5, 75, 30), "seq_len_q": 1, "seq_len": 75},
    {"seq_len_q": 9, "seq_len": 40, "min_seq_len": 40},
]
PLAIN = {"batch": 3, "num_head": 4, "num_kv_heads": 2, "probe": "noise"}


def cases(function):
    """Each value of its own features, on shapes and in precisions that take turns."""
    claims = declaration_of(function).claims
    d, dv = claims.head_dims[1] if claims.head_dims else (16, 16)
    settings = [
        setting for feature in FEATURES if feature.stage > 10 for setting in feature.choices(claims, False)
    ]
    settings = [s for s in settings if not s.keys() & {"scale_bmm1", "window", "tokens_per_block"}]
    settings += [
        {"tokens_per_block": 16, "append": True, "rotary": "half"},
        {"cache_slack": 3, "causal": True},
    ]
    settings += [{"topk": 200}, {}, {"window": (0, 0), "causal": True}]
    found = [
        FmhaArgs(**PLAIN | shape | setting, head_dim=d, head_dim_v=dv, precision=precision)
        for shape in SHAPES
        for setting, precision in zip(settings, cycle(["fp32", "bf16", "fp32", "fp16_fp32"]))
    ]
    found += [
        FmhaArgs(**s) for feature in FEATURES if feature.expects_error for s in feature.specials(claims)
    ]
    return [case for case in found if refusal(case, claims) is None]


@pytest.mark.parametrize("name", zoo_serving.CORRECT)
def test_a_correct_kernel_passes(name):
    function = zoo_serving.CORRECT[name]()
    chosen = cases(function)
    chosen = [*chosen[:: len(chosen) // 5 + 1], chosen[-1]._replace(probe=None)]
    assert [(case.id, answer.stdout, answer.stderr) for case, answer in failures(function, chosen)] == []


def test_no_bias_of_minus_infinity_meets_a_score_mod_that_would_make_it_finite():
    function = zoo_serving.CORRECT["everything"]()
    smoke = tier_of(function)
    start = min((case for case in smoke if case.score_mod == "pressed" and case.seq_len > 40), key=flops)
    tried = [start._replace(bias=form) for form in {case.bias for case in smoke}]
    taken = [case for case in tried if not refusal(case, declaration_of(function).claims)]
    assert 3 < len(taken) < len(tried)
    assert [case.id for case, _ in failures(function, taken)] == []


@pytest.mark.parametrize("name", zoo_serving.FAULTS)
def test_a_quiet_fault_is_caught(name):
    function = zoo_serving.FAULTS[name]()
    _, answer = next(failures(function, cases(function)))
    assert "FAILED" in answer.stdout, answer.stderr


@pytest.mark.parametrize("name", ["rotary", "score_mod", "declared_score_mod", "topk"])
def test_gradients_go_through(name):
    function = zoo_serving.CORRECT[name]()
    chosen = [case._replace(backward=True) for case in cases(function)[1:4]]
    assert [(case.id, answer.stdout, answer.stderr) for case, answer in failures(function, chosen)] == []


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"score_mod": "relu"}, "score_mod must be a function"),
        ({"vary": {"num_splits": 4}}, "vary must be a dict from its parameters to"),
        (
            {"vary": {"splits": (1, 2)}},
            "vary names 'splits', but it has no such parameter; did you mean 'num_s",
        ),
        ({"empty_rows": "nan"}, "empty_rows must be 'zeros' or 'undefined'"),
        ({"shared_kv": 1}, "shared_kv must be True or False"),
        ({"allows": ("narrow_partial",)}, "did you mean 'narrow_partials'"),
        ({"replayble": True}, "did you mean 'replayable'"),
        ({"heads": (16.0,)}, "heads must be whole numbers or rising ranges"),
        ({"unclaims": "biass"}, "did you mean 'bias'"),
    ],
)
def test_a_malformed_declaration_is_named(declared, message):
    with pytest.raises(HarnessError, match=message):
        declaration_of(kernel(**declared)(lambda q, k, v, num_splits=1: q))


def test_a_score_mod_that_raises_is_named_and_not_charged_to_the_kernel():
    def only_for_scalars(score, b, h, i, j):
        return score if i > j else -score

    with pytest.raises(HarnessError, match=r"the score_mod only_for_scalars failed with .* broadcast"):
        check_kernel(kernel(score_mod=only_for_scalars)(lambda q, k, v: q))


def test_names_count_only_as_the_contract_means_them():
    def attention(q, k, v, sm_scale, is_causal=False, bias=True, block_size=128, rotary_interleaved=True): ...

    claims = declaration_of(kernel(unclaims="bias")(attention)).claims
    assert (claims.features, claims.unknown) == (
        ("scale", "causal"),
        ("bias", "block_size", "rotary_interleaved"),
    )
