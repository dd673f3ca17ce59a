"""Cases that a worker does not attempt. Unlike the rules on memory and work, no option lifts these."""

from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops, query_length

_BYTES_AN_ELEMENT = 10
"""The oracle holds the drawn values, the rounded ones and a guarded copy."""
_BYTES_A_SEQUENCE = 1000
_MOST_CPU_FLOPS, _MOST_FLOPS = 10**14, 10**18
"""Each is a quarter of an hour or more for one call, and a case takes several."""


def size_refusal(case: FmhaArgs, memory: int, *, on_cpu: bool) -> str | None:
    """Arithmetic alone, so it is quick at any size. `memory` is the device's, in bytes."""
    if (needed := _least_bytes(case)) > memory:
        return (
            f"the case is too large: its tensors need at least {needed >> 30:,} GiB, and the limit is the "
            f"device's memory, {memory / 2**30:.0f} GiB; lower the lengths, the batch or the heads"
        )
    if (work := flops(case)) > (most := _MOST_CPU_FLOPS if on_cpu else _MOST_FLOPS):
        return (
            f"the case is too large: it is {work // 10**12:,} TFLOP of work, and the limit on this device is "
            f"{most // 10**12:,}; lower the lengths, the batch, the heads or the runs"
        )
    return None


def _least_bytes(case: FmhaArgs) -> int:
    kv_heads, page = case.num_kv_heads or case.num_head, case.tokens_per_block or 0
    queries = sum(case.q_lens) if case.q_lens else _total(case, query_length(case))
    keys = sum(case.kv_lens) if case.kv_lens else _total(case, case.seq_len)
    slots = max(keys + case.batch * (case.cache_slack or 0), case.batch * page)
    tokens = max(queries, 1) * case.num_head + slots * kv_heads
    needed = _BYTES_AN_ELEMENT * tokens * (case.head_dim + (case.head_dim_v or case.head_dim))
    needed += _BYTES_A_SEQUENCE * case.batch + 4 * queries * kv_heads * (case.topk or 0)
    if case.mask_pattern or case.custom_mask or case.dropout_p:
        needed += 2 * max(case.q_lens or [query_length(case)]) * max(case.kv_lens or [case.seq_len])
    return needed


def _total(case: FmhaArgs, longest: int) -> int:
    """Lengths that are drawn come to half the longest, or more."""
    if case.fix_s or case.min_seq_len >= case.seq_len:
        return case.batch * (longest if longest > case.seq_len else min(longest, case.min_seq_len))
    return (case.batch + 1) * longest // 2


def isolation_refusal(case: FmhaArgs) -> str | None:
    if case.probe in FAR_PROBES:
        return "--isolate would have to copy the gigabytes between far slices"
    if case.skip_checks:
        return "--isolate times nothing, since the copies between processes would count"
    return None
