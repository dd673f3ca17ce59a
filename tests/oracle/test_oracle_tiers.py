"""What a tier holds, for wide kernels and narrow ones. No case is launched."""

from dataclasses import replace
from itertools import product

import pytest
from in_process import tier

from fmha_harness import FmhaArgs, HarnessError, kernel
from fmha_harness.attention.claims import Claims
from fmha_harness.cases.geometry import query_length, sequence_groups
from fmha_harness.contract.limits import needed_parameters
from fmha_harness.search.regimes import REGIMES, regimes_of

DENSE = Claims(features=("scale", "causal", "softcap"), layouts=("bhsd",), tiles=(80,))
PAGED = Claims(
    features=("causal", "window", "sinks", "return_lse", "cu_seqlens_q", "block_table", "kv_lens"),
    layouts=("paged",),
)


def lengths(case):
    return [length for group in sequence_groups(case) for length in (group.queries, group.keys)]


def shapes(cases):
    return {(query_length(c), c.seq_len, c.batch, c.num_head, c.head_dim) for c in cases}


def kinds(cases):
    return {(*shapes([case]), frozenset(needed_parameters(case))) for case in cases}


def test_every_feature_meets_every_regime():
    cases = tier("smoke", PAGED)
    met = {pair for case in cases for pair in product(regimes_of(case), needed_parameters(case))}
    assert met >= set(product(REGIMES, ("causal", "window", "sinks", "return_lse")))
    assert {1, 1024} <= {case.tokens_per_block for case in cases}
    assert max(case.seq_len for case in cases) > 16384
    assert any(case.kv_lens and case.kv_lens[0] < case.seq_len for case in cases)


def test_tiers_are_seeded_and_follow_declared_tiles():
    smoke = tier("smoke", DENSE)
    assert smoke == tier.__wrapped__("smoke", DENSE)
    assert len(shapes(tier("smoke", DENSE, 1)) & shapes(smoke)) < len(smoke) / 5
    assert {79, 81, 120} & {length for case in smoke for length in lengths(case)}


@pytest.mark.slow
def test_the_standard_tier_begins_with_smoke():
    smoke, standard = tier("smoke", DENSE), tier("standard", DENSE)
    assert standard[: len(smoke)] == smoke
    assert len(standard) > 3 * len(smoke)


def test_the_first_case_is_a_plain_one():
    first = tier("smoke", DENSE)[0]
    assert (needed_parameters(first), first.probe, first.kv_lens, first.num_kv_heads) == (
        [],
        None,
        None,
        None,
    )


def test_a_pair_of_calls_differs_in_each_feature_alone():
    differences = set()
    for later in (case for case in tier("smoke", DENSE) if case.after):
        earlier = FmhaArgs.from_flags(later.after[0].split())
        changed = {
            name for name, one, other in zip(later._fields, earlier, later, strict=True) if one != other
        }
        follow = {"q_lens", "kv_lens"} if "batch" in changed else set()  # a ragged batch lists its members
        differences.add(frozenset(changed - {"probe", "after"} - follow))
    alone = [(), ("causal",), ("softcap",), ("scale_bmm1",), ("precision",), ("batch",)]
    assert differences >= set(map(frozenset, alone))


def test_a_kernel_for_self_attention_gets_neither_empty_nor_huge_squares():
    def refuses(case):
        return None if all(group.queries == group.keys for group in sequence_groups(case)) else "only squares"

    longest = [
        max(group.queries for group in sequence_groups(case)) for case in tier("smoke", DENSE, 0, refuses)
    ]
    assert 0 < min(longest) < max(longest) < 4096


def test_a_kernel_that_compiles_gets_few_variants():
    fields = ("precision", "head_dim", "num_head", "num_kv_heads", "scale_bmm1", "softcap")
    cases = tier("smoke", replace(DENSE, compiles=True))
    assert len({tuple(getattr(case, field) for field in fields) for case in cases}) < 50
    assert len(shapes(cases)) > 200


# Each gives one reason for all of its limits, so the search learns nothing from the words.
NARROW = {
    "decode": (PAGED, lambda c: set(lengths(c)[::2]) == {1}),
    "mla": (DENSE, lambda c: (c.num_head % 16, c.num_kv_heads, c.head_dim, c.head_dim_v) == (0, 1, 576, 512)),
    "causal_squares": (DENSE, lambda c: c.causal and query_length(c) == c.seq_len and not c.kv_lens),
    "whole_tiles": (DENSE, lambda c: all(length % 128 == 0 for length in lengths(c))),
    "round_heads_one_page": (PAGED, lambda c: c.num_head.bit_count() == 1 and c.tokens_per_block == 256),
    "declared": (replace(DENSE, key_lens=(range(1000, 1100, 7),), heads=(range(37, 38),)), lambda c: True),
}


@pytest.mark.parametrize(("claims", "takes"), NARROW.values(), ids=NARROW)
def test_a_narrow_kernel_gets_as_many_cases_as_a_wide_one(claims, takes):
    cases = tier("smoke", claims, 0, lambda case: None if takes(case) else "no")
    assert len(kinds(cases)) > 0.7 * len(kinds(tier("smoke", DENSE)))
    assert max(case.seq_len for case in cases) > 1024
    assert max(case.batch for case in cases) >= 16


def test_a_feature_that_needs_another_is_found():
    cases = tier("smoke", DENSE, 0, lambda case: "no" if case.softcap and not case.causal else None)
    assert sum(bool(case.softcap) for case in cases) > 50
    assert sum(not case.causal for case in cases) > 50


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
