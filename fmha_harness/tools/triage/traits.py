"""What a case's fields imply, under the names by which conditions and suggested rules ask for it."""

from typing import NamedTuple

from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import FEATURES, OWNERS, switched_on
from fmha_harness.cases.args import Case
from fmha_harness.cases.geometry import masking, query_length

OPTIONAL_FEATURES = tuple(
    feature.name
    for feature in FEATURES
    if feature.fields and feature.role is Role.ATTENTION and feature is not OWNERS["precision"]
)


def features_on(case: Case) -> frozenset[str]:
    """The names of those that the case asks for."""
    return frozenset(feature.name for feature in switched_on(case.as_fmha()))


def features_in_effect(case: Case) -> frozenset[str]:
    """Of those, the ones without which the answer would be another, unlike a window wider than the keys."""
    case = case.as_fmha()
    return frozenset(feature.name for feature in switched_on(case) if feature.has_effect(case))


class Traits(NamedTuple):
    causal: bool
    windowed: bool
    chunked: bool
    grouped_heads: bool
    ragged: bool
    empty_sequence: bool
    more_keys_than_queries: bool
    more_queries_than_keys: bool
    unequal_head_dims: bool
    queries: int
    value_dim: int
    group_size: int
    """Query heads for each KV head."""
    left_window: int | None


def traits(case: Case) -> Traits:
    case = case.as_fmha()
    mask, queries = masking(case), query_length(case)
    value_dim, group_size = (
        case.head_dim_v or case.head_dim,
        case.num_head // (case.num_kv_heads or case.num_head),
    )
    keys = case.kv_lens or (case.seq_len,)
    rows = case.q_lens or ((queries,) if queries > case.seq_len else [min(queries, n) for n in keys])
    pairs = [(rows[at % len(rows)], keys[at % len(keys)]) for at in range(max(len(rows), len(keys)))]
    drawn = not case.kv_lens and not case.fix_s and case.batch > 1 and case.min_seq_len < case.seq_len
    return Traits(
        causal=mask.causal,
        windowed=mask.window is not None,
        chunked=mask.chunk_size is not None,
        grouped_heads=group_size > 1,
        ragged=drawn or len(set(pairs)) > 1,
        empty_sequence=0 in keys or 0 in rows,
        more_keys_than_queries=any(q < k for q, k in pairs),
        more_queries_than_keys=any(q > k for q, k in pairs),
        unequal_head_dims=value_dim != case.head_dim,
        queries=queries,
        value_dim=value_dim,
        group_size=group_size,
        left_window=mask.window[0] if mask.window else None,
    )
