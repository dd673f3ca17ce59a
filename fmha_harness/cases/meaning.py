"""What a case's flags imply. The fields stay as they were written; inference happens here."""

from typing import NamedTuple

from fmha_harness.cases.args import Case, FmhaArgs


class Masking(NamedTuple):
    """A case's masks, in the terms of the kernel contract."""

    causal: bool
    window: tuple[int | None, int | None] | None
    chunk_size: int | None
    pattern: str | None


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
