"""Lengths, heads and head sizes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from fmha_harness.attention.claims import LIMITS, Claims
from fmha_harness.attention.feature import Feature, Role
from fmha_harness.attention.lengths import sequence_groups
from fmha_harness.attention.parts import (
    Field,
    Fields,
    Keyword,
    Parameter,
    first_reason,
    true_or_false,
)
from fmha_harness.attention.spelling import (
    Integer,
    KvHeads,
    Lengths,
    Switch,
)


def _divides_heads(case: Fields) -> str | None:
    if case.num_head % (case.num_kv_heads or 1):
        return f"num_kv_heads={case.num_kv_heads} must divide num_head={case.num_head}"
    return None


def _fits_batch(name: str, case: Fields) -> str | None:
    limit = "seq_len_q" if name == "q_lens" and case.seq_len_q is not None else "seq_len"
    lengths, most = getattr(case, name), getattr(case, limit)
    if len(lengths) != case.batch:
        return f"{name} holds {len(lengths)} lengths, but must hold batch={case.batch}"
    return f"{name} holds {max(lengths)}, which is above {limit}={most}" if max(lengths) > most else None


def _tile_size(value: object) -> object:
    if value is not None and (type(value) is not int or value < 2):
        raise ValueError("the size of a tile, such as 64")
    return value


class Sizes(Feature):
    name, stage, role = "sizes", 0, Role.SHAPE
    fields = (
        Field(0, "seq_len", Integer("-s", "s", least=0), 256),
        Field(1, "min_seq_len", Integer("-min-s", "min", least=0), 1),
        Field(2, "head_dim", Integer("-d", "d"), 64),
        Field(3, "batch", Integer("-b", "b"), 1),
        Field(4, "num_head", Integer("-h", "h"), 1),
        Field(16, "num_kv_heads", KvHeads("-grouped-query-attention -gqa", "kv"), check=_divides_heads),
        Field(18, "head_dim_v", Integer("-dv", "dv")),
        Field(19, "seq_len_q", Integer("-s-q -x-s-q", "sq", least=0)),
        Field(20, "fix_s", Switch("-fix-s", "fixed"), False),
        Field(58, "q_lens", Lengths("-x-q-lens", "qlens"), check=partial(_fits_batch, "q_lens")),
        Field(59, "kv_lens", Lengths("-x-kv-lens", "kvlens"), check=partial(_fits_batch, "kv_lens")),
    )
    parameters = (
        Parameter(
            "cu_seqlens_q",
            "int32 `[batch + 1]`: where each sequence starts in a packed `q`",
            spellings=("query_start_loc", "qo_indptr", "cu_seq_q"),
        ),
        Parameter("cu_seqlens_kv", "Likewise for `k` and `v`", spellings=("cu_seqlens_k", "cu_seq_k")),
    )
    keywords = (
        Keyword("equal_lengths", False, "Each sequence has as many queries as keys", true_or_false),
        Keyword("equal_head_dims", False, "V has the head size of Q and K", true_or_false),
        Keyword("whole_tiles", None, "All lengths are multiples of this size", _tile_size),
    )

    def is_on(self, case: Fields) -> bool:
        return True

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        if claims.head_dims and (case.head_dim, case.head_dim_v or case.head_dim) not in claims.head_dims:
            return "the head size is not among those that it declares"
        for name, what in LIMITS.items():
            taken = getattr(claims, name)
            if taken and not all(any(size in span for span in taken) for size in _sizes(case)[name]):
                return f"the number of {what} is not among those that it declares"
        if not claims.declared:
            return None
        lengths, tile = [group[1:] for group in sequence_groups(case)], claims.declares("whole_tiles")
        return first_reason(
            (
                claims.declares("equal_lengths") and any(queries != keys for queries, keys in lengths),
                "it takes only as many queries as keys",
            ),
            (
                claims.declares("equal_head_dims") and case.head_dim_v not in (None, case.head_dim),
                "it takes only a V with the head size of Q",
            ),
            (
                tile and any(length % tile for pair in lengths for length in pair),
                f"it takes only lengths that are multiples of {tile}",
            ),
        )


def _sizes(case: Fields) -> dict[str, Iterable[int]]:
    groups, kv_heads = sequence_groups(case), case.num_kv_heads or case.num_head
    return {
        "query_lens": (group.queries for group in groups),
        "key_lens": (group.keys for group in groups),
        "batches": [case.batch],
        "heads": [case.num_head],
        "kv_heads": [kv_heads],
        "group_sizes": [case.num_head // kv_heads],
    }
