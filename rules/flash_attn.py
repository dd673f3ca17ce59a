"""Faults in flash-attn 2, and in torch's copy of it. They were read in its source, not seen on a GPU."""

from fmha_harness import FmhaArgs, FmhcaArgs, Kernel, XFail, masking, rule, sequence_groups


def _call_keys(case: FmhaArgs, kernel: Kernel, own_keys: int) -> tuple[int, int]:
    """The most keys in a sequence's call, and the size to which the library fits a window there."""
    groups = sequence_groups(case)
    longest = max(group.keys for group in groups)
    if "varlen" in kernel.name:
        return longest, longest
    keys = longest if len({group.queries for group in groups}) == 1 else own_keys
    if "-paged" in kernel.name:
        page = case.tokens_per_block or 256
        return keys, -(-keys // page) * page
    return (keys, keys + (case.cache_slack or 0)) if "-kvcache" in kernel.name else (own_keys, own_keys)


@rule(kernels=["flash-attn2*", "torch-varlen*"])
def flash_attn2_fits_windows_to_the_keys(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> XFail | None:
    """It takes a right side of as many keys as there are for an open one, and the other way round.

    The two differ for the first rows of a sequence that has more queries than keys.
    """
    case = case.as_fmha()
    causal, window, *_ = masking(case)
    if causal or not window:
        return None
    left, right = window
    for _, queries, own_keys in sequence_groups(case):
        (keys, size), reach = _call_keys(case, kernel, own_keys), queries - 1
        if not own_keys or reach <= size or (right is not None and right < size):
            continue
        used = reach if left is None or left >= keys else size
        if used != (reach if right is None else min(right, reach)):
            reason = "with more queries than keys, a wide or open right side is changed (read in 2.8.3)"
            return XFail(reason, strict=False)  # a cache may be roomier, and ALiBi may hide the far keys
    return None
