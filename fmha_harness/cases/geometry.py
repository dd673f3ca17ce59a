"""What a case's flags imply. The fields stay as they were written; inference happens here."""

import random
from typing import NamedTuple

from fmha_harness.cases.args import Case, FmhaArgs


class Masking(NamedTuple):
    """A case's masks, in the terms of the kernel contract."""

    causal: bool
    window: tuple[int | None, int | None] | None
    chunk_size: int | None
    pattern: str | None


class Group(NamedTuple):
    """Sequences that share their lengths: a whole uniform batch, or one member of a ragged one."""

    sequences: int
    queries: int
    keys: int


def masking(case: FmhaArgs) -> Masking:
    causal = case.causal or case.sliding_or_chunked_causal or case.alibi or bool(case.chunked_attention_size)
    window, size = case.window, case.sliding_window_size
    if size is not None and size < case.seq_len:
        window = (size // 2, size // 2) if case.bidirectional else (size - 1, 0)
        causal = causal or not case.bidirectional
    pattern = "causal" if case.custom_mask else case.mask_pattern
    return Masking(causal, window, case.chunked_attention_size or case.chunk_size, pattern)


def query_length(case: FmhaArgs) -> int:
    return case.seq_len if case.seq_len_q is None else case.seq_len_q


def sequence_groups(case: FmhaArgs) -> tuple[Group, ...]:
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


def flops(case: Case) -> int:
    """An upper bound on the work of a launch: full lengths, no mask, every repeat."""
    case = case.as_fmha()
    queries = case.q_lens or (query_length(case),)
    keys = case.kv_lens or (case.seq_len,)
    if len(queries) == len(keys) == case.batch:
        pairs = sum(q * k for q, k in zip(queries, keys, strict=True))
    else:
        pairs = case.batch * max(queries) * max(keys)
    repeats = (case.runs or 1) + (case.warm_up_runs or 0)
    return 2 * pairs * case.num_head * (case.head_dim + (case.head_dim_v or case.head_dim)) * repeats
