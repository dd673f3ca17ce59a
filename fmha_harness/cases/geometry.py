"""What a case's flags imply. The fields stay as they were written; inference happens here."""

from typing import NamedTuple

from fmha_harness.attention.features import mask, plain_arguments
from fmha_harness.attention.features.rotary import rotated_channels
from fmha_harness.attention.lengths import Group, query_length, sequence_groups
from fmha_harness.cases.args import Case, FmhaArgs

__all__ = ["Group", "Masking", "flops", "masking", "query_length", "rotated_channels", "sequence_groups"]


class Masking(NamedTuple):
    """A case's masks, in the terms of the kernel contract."""

    causal: bool
    window: tuple[int | None, int | None] | None
    chunk_size: int | None
    pattern: str | None


def masking(case: FmhaArgs) -> Masking:
    given = plain_arguments(case)
    return Masking("causal" in given, given.get("window"), given.get("chunk_size"), mask.pattern_of(case))


def flops(case: Case) -> int:
    """An upper bound on the work of a launch: full lengths, no mask, every repeat."""
    case = case.as_fmha()
    longest = min(case.min_seq_len, case.seq_len) if case.fix_s and not case.kv_lens else case.seq_len
    queries = case.q_lens or (longest if case.seq_len_q is None else case.seq_len_q,)
    keys = case.kv_lens or (longest,)
    if len(queries) == len(keys) == case.batch:
        pairs = sum(q * k for q, k in zip(queries, keys, strict=True))
    else:
        pairs = case.batch * max(queries) * max(keys)
    repeats = (case.runs or 1) + (case.warm_up_runs or 0)
    return 2 * pairs * case.num_head * (case.head_dim + (case.head_dim_v or case.head_dim)) * repeats
