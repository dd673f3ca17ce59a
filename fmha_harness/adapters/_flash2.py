"""What flash-attn 2's operators need of a call, in its package and in torch's copy of it."""

from fmha_harness import FmhaArgs
from fmha_harness.adapters._band import band
from fmha_harness.cases.geometry import masking, sequence_groups


def folds_heads(case: FmhaArgs, most_queries: int, most_keys: int) -> bool:
    """With one query and no mask, it turns each group of heads into the queries of one head."""
    left, right = band(masking(case).causal, masking(case).window)
    is_open = (left is None or left >= most_keys) and not right
    is_grouped = case.num_kv_heads not in (None, case.num_head)
    has_alibi = case.alibi or case.alibi_non_causal
    return most_queries == 1 and is_grouped and is_open and not has_alibi and not case.dropout_p


def folds_an_empty_sequence(case: FmhaArgs) -> bool:
    """Its packed function folds as if every sequence had a query, and raises an error if one has none."""
    _, queries, keys = zip(*sequence_groups(case), strict=True)
    return min(queries) == 0 and folds_heads(case, max(queries), max(keys))
