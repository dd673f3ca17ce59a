"""The useful work in a binary's case. Binaries count hidden scores too, which flatters a causal kernel."""

from fmha_harness.cases.args import Case, FmhcaArgs
from fmha_harness.cases.geometry import masking, sequence_groups


def visible_flops(case: Case) -> int | None:
    """None where the binary draws lengths of its own, which we can't know."""
    import numpy as np  # which would cost every start a tenth of a second

    if isinstance(case, FmhcaArgs):
        drawn = case.min_seq_len < case.seq_len_q
    else:
        drawn = case.min_seq_len < case.seq_len and not (case.fix_s or case.kv_lens)
    case = case.as_fmha()
    mask = masking(case)
    if drawn or mask.pattern not in (None, "causal"):
        return None
    left, right = mask.window or (None, None)
    pairs = 0
    for sequences, queries, keys in sequence_groups(case):
        position = np.arange(keys - queries, keys)
        firsts, lasts = [np.zeros_like(position)], [np.full_like(position, keys - 1)]
        if mask.causal or mask.pattern:
            lasts.append(position)
        if left is not None:
            firsts.append(position - left)
        if right is not None:
            lasts.append(position + right)
        if mask.chunk_size:
            firsts.append(position // mask.chunk_size * mask.chunk_size)
            lasts.append(firsts[-1] + mask.chunk_size - 1)
        pairs += sequences * int((np.min(lasts, 0) - np.max(firsts, 0) + 1).clip(0).sum())
    return 2 * pairs * case.num_head * (case.head_dim + (case.head_dim_v or case.head_dim))
