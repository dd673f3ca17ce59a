"""The lengths of a case's sequences."""

import random
from typing import NamedTuple

from fmha_harness.attention.parts import Fields

MOST_SMS = 148
"""Of any GPU. With more tiles than that, a persistent kernel gives some program a second one."""


def tiles_of(queries: int) -> int:
    """At the largest usual tile."""
    return -(-queries // 128)


class Group(NamedTuple):
    """Sequences that share their lengths: a whole uniform batch, or one member of a ragged one."""

    sequences: int
    queries: int
    keys: int


def query_length(case: Fields) -> int:
    return case.seq_len if case.seq_len_q is None else case.seq_len_q


def sequence_groups(case: Fields) -> tuple[Group, ...]:
    """The oracle's lengths. The first is as long as the case says, so that a case tests its own length."""
    shortest, most_queries = min(case.min_seq_len, case.seq_len), query_length(case)

    def queries_for(keys: int) -> int:
        return most_queries if most_queries > case.seq_len else min(most_queries, keys)

    if not (case.kv_lens or case.q_lens) and (case.fix_s or shortest == case.seq_len):
        return (Group(case.batch, queries_for(shortest), shortest),)
    draw = random.Random(case.seed or 0)
    longest = shortest if case.fix_s else case.seq_len
    keys = case.kv_lens or (longest, *(draw.randint(shortest, longest) for _ in range(case.batch - 1)))
    pairs = list(zip(case.q_lens or map(queries_for, keys), keys, strict=True))
    if len(set(pairs)) == 1:
        return (Group(case.batch, *pairs[0]),)
    return tuple(Group(1, *pair) for pair in pairs)


def has_more_queries(case: Fields) -> bool:
    """Than keys, in any sequence."""
    return any(group.queries > group.keys for group in sequence_groups(case))
