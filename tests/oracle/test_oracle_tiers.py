from dataclasses import replace
from itertools import chain, combinations, product

import pytest
from in_process import tier

from fmha_harness import HarnessError, kernel
from fmha_harness.cases.geometry import query_length
from fmha_harness.contract.claims import Claims
from fmha_harness.search.axes import axes
from fmha_harness.search.build import build_tier

CLAIMS = Claims(
    features=("scale", "causal", "softcap"), layouts=("bhsd",), head_dims=((32, 32), (64, 64)), tiles=(80,)
)


@pytest.mark.parametrize(
    ("name", "strength", "compiles"), [("smoke", 2, False), ("smoke", 2, True), ("full", 3, False)]
)
def test_every_combination_of_claimed_values_is_met(name, strength, compiles):
    offered, cases = axes(CLAIMS, wide=False), tier(name, replace(CLAIMS, compiles=compiles))
    claimed = ["precision", "lengths", "head size", "heads", "causal", "scale", "softcap"]

    def having(setting):
        return {i for i, case in enumerate(cases) if all(getattr(case, f) == v for f, v in setting.items())}

    holders = [[having(setting) for setting in offered[axis]] for axis in claimed]
    for some in combinations(holders, strength):
        assert all(set.intersection(*sets) for sets in product(*some))


@pytest.mark.parametrize("seed", range(3))
def test_no_pair_is_met_only_with_one_query_or_key(seed):
    claims = replace(CLAIMS, head_dims=())
    cases = [case for case in tier("smoke", claims, seed) if min(query_length(case), case.seq_len) > 1]
    settings = list(chain(*axes(claims, wide=False).values()))
    for fields in combinations(("precision", "head_dim", "causal", "softcap"), 2):
        values = [{setting[field] for setting in settings if field in setting} for field in fields]
        assert set(product(*values)) <= {tuple(getattr(case, field) for field in fields) for case in cases}


def test_tiers_are_seeded_nested_and_follow_declared_tiles():
    smoke = tier("smoke", CLAIMS)
    assert smoke == tier.__wrapped__("smoke", CLAIMS)
    assert {case._replace(seed=None) for case in tier("smoke", CLAIMS, 1)} != set(smoke)
    assert set(smoke) < set(tier("standard", CLAIMS)) < set(tier("full", CLAIMS))
    assert {79, 81, 120} <= {case.seq_len for case in smoke}


def test_a_kernel_that_compiles_gets_fewer_variants():
    def variants(claims):
        fields = ("precision", "head_dim", "num_head", "num_kv_heads", "scale_bmm1", "softcap")
        return {tuple(getattr(case, field) for field in fields) for case in tier("smoke", claims)}

    assert len(variants(replace(CLAIMS, compiles=True))) <= len(variants(CLAIMS)) / 2


def test_a_causal_only_kernel_still_gets_a_whole_tier():
    assert sum(case.causal for case in build_tier("smoke", CLAIMS, lambda case: case.causal)) > 100


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"precisions": ["bfloat16"]}, "no precision 'bfloat16'"),
        ({"layout": "bhds"}, "did you mean"),
        ({"head_dim": 64}, "did you mean 'head_dims'"),
        ({"tiles": [0]}, "above 0"),
        ({"level": "O3"}, "no level 'O3'"),
        ({"on": {"level": "O2"}}, "on must look like"),
        ({"on": {"cpu": {"level": "O3"}}}, "no level 'O3'"),
        ({"on": {"cpu": {"levle": "O2"}}}, "did you mean 'level'"),
    ],
)
def test_a_bad_declaration_is_refused(declared, message):
    with pytest.raises(HarnessError, match=message):
        kernel(**declared)
