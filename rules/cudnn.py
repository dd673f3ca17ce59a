"""Faults in cuDNN's attention, as torch calls it. docs/libraries.md has a reproducer for each."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Group, Kernel, XFail, masking, rule, sequence_groups

_KERNELS = ["torch-sdpa", "torch-sdpa-cudnn"]
_SEEN = "seen with torch 2.11 and cuDNN 9.19"
_ENOUGH_DRAWS = 90
"""Pairs times the rarer outcome's rate squared, at which a correlation of 0.75 passes the oracle's bound."""


def _given_to_cudnn(case: FmhaArgs, kernel: Kernel, hardware: Device) -> list[Group]:
    """On sm90 it is torch's first choice. Other GPUs and releases have not been tried."""
    releases = (kernel.version("torch")[:2], kernel.version("cudnn")[:2])
    if hardware.compute_cap != 90 or releases != ((2, 11), (9, 19)) or case.precision == "fp32":
        return []
    if any(size % 8 or size > 256 for size in (case.head_dim, case.head_dim_v or 8)):
        return []
    return [group for group in sequence_groups(case) if group.queries and group.keys > 1]


@rule(kernels=_KERNELS)
def cudnn_mask_is_finite(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> XFail | None:
    """A boolean mask subtracts only 65,504, so a hidden key can win, and an empty row is not zero."""
    case = case.as_fmha()
    hidden = masking(case)
    for group in _given_to_cudnn(case, kernel, hardware):
        if not case.probe and (hidden.pattern or (hidden.causal and 1 < group.queries != group.keys)):
            return XFail(f"a mask lets hidden keys through ({_SEEN})", match="output at")
    return None


@rule(kernels=_KERNELS)
def cudnn_dropout_is_correlated(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> XFail | None:
    """Four rows of each eight drop the same keys. A small mask has too few draws to show it."""
    case = case.as_fmha()
    if not case.dropout_p:
        return None
    causal, pairs = masking(case).causal, 0
    for sequences, queries, keys in _given_to_cudnn(case, kernel, hardware):
        seen = (max(keys - queries + row + 1, 0) if causal else keys for row in range(queries) if queries > 2)
        pairs += sequences * case.num_head * sum(seen)
    if pairs * min(case.dropout_p, 1 - case.dropout_p) ** 2 < _ENOUGH_DRAWS:
        return None
    return XFail(f"dropout masks of nearby rows are alike ({_SEEN})", match="its mask is not independent")


@rule(kernels=_KERNELS)
def cudnn_backward_overflows(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> XFail | None:
    """With half of the last tile of 128 keys in use, an LSE below -88.7 makes dQ NaN."""
    case = case.as_fmha()
    if not case.backward or case.probe:
        return None
    causal = masking(case).causal
    for _, queries, keys in _given_to_cudnn(case, kernel, hardware):
        if keys % 128 == 64 and not (causal and queries == keys):
            return XFail(f"very low scores make dQ NaN (pytorch#196678; {_SEEN})", match="(?i)dq.* is nan")
    return None
