"""Faults in torch's scaled_dot_product_attention. docs/libraries.md has a reproducer for each."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Kernel, XFail, masking, rule, sequence_groups

_LANES = {"AVX512": 16, "AVX2": 8}


@rule(kernels=["torch-sdpa", "torch-sdpa-flash"])
def torch_swallows_nan_queries(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> XFail | None:
    """From torch 2.5, CPU flash gives zeros for a NaN query with fewer keys than a vector has lanes."""
    case = case.as_fmha()
    if case.probe != "nan_query" or hardware.is_gpu or kernel.version("torch") < (2, 5):
        return None
    if case.seq_len < _LANES.get(kernel.versions["cpu"], 4) and case.head_dim_v in (None, case.head_dim):
        return XFail(
            "a NaN query gives zeros (pytorch#141128; seen in 2.13)", match="is 0, but should be nan"
        )
    return None


def _has_fp16_rows_without_keys(case: FmhaArgs, kernel: Kernel) -> bool:
    is_affected = case.precision.startswith("fp16") and kernel.version("torch") >= (2, 13)
    return is_affected and any(group.queries and not group.keys for group in sequence_groups(case))


@rule(kernels="torch-sdpa*")
def torch_without_keys_gets_every_probe(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> FmhaArgs | None:
    """Only some probes make Q large enough for the next rule's fault, and a quick case draws its probes."""
    if isinstance(case, FmhaArgs) and case.probe == "quick" and _has_fp16_rows_without_keys(case, kernel):
        return case._replace(probe=None)
    return None


@rule(kernels="torch-sdpa*")
def torch_sums_q_without_keys(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> XFail | None:
    """With no keys, torch 2.13 returns NaN in place of zeros if the sum of Q overflows fp16."""
    case = case.as_fmha()
    if case.probe is None and _has_fp16_rows_without_keys(case, kernel):
        return XFail("no keys and a large Q give NaN in fp16 (seen in 2.13)", match=r"0 of 0 keys\).* is nan")
    return None


@rule(kernels=["torch-sdpa", "torch-sdpa-flash"])
def torch_scales_its_causal_mask(
    case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device
) -> XFail | None:
    """In torch 2.13, CPU flash with `is_causal` and a scale of 0 or less gives NaN."""
    case = case.as_fmha()
    if case.scale_bmm1 is None or case.scale_bmm1 > 0 or hardware.is_gpu or kernel.version("torch") < (2, 13):
        return None
    mask = masking(case)
    is_flash = case.head_dim_v in (None, case.head_dim) and not case.dropout_p
    is_square = any(group.queries == group.keys > 1 for group in sequence_groups(case))
    if is_flash and is_square and mask.causal and not mask.pattern:
        return XFail("is_causal with a scale of 0 or less gives NaN (seen in 2.13)", match="output at")
    return None
