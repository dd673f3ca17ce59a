"""Faults in FlashInfer. They were read in its source, not seen on a GPU."""

from fmha_harness import FmhaArgs, FmhcaArgs, XFail, masking, rule, sequence_groups

_SMALLEST_TILE, _SMALLEST_SPLIT = 16, 128


@rule(kernels=["flashinfer", "flashinfer-paged"])
def flashinfer_splits_cut_open_windows(case: FmhaArgs | FmhcaArgs) -> XFail | None:
    """Its split plan covers the window and one tile of queries, though an open right side sees further."""
    case = case.as_fmha()
    causal, window, *_ = masking(case)
    left, right = window or (None, None)
    if causal or left is None or right is not None:
        return None
    spans = (min(keys, queries + left) for _, queries, keys in sequence_groups(case))
    if max(spans) <= max(left + _SMALLEST_TILE, _SMALLEST_SPLIT):
        return None
    reason = "a split plan loses the last keys of a left-only window (flashinfer#4992; read in 0.7.8)"
    return XFail(reason, strict=False)  # whether it splits depends on the GPU and on its backend
