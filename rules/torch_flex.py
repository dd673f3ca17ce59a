"""Faults in torch's flex_attention. docs/libraries.md has a reproducer for each."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Kernel, XFail, masking, rule, sequence_groups

_INDEX_ERROR = r"IndexError: (max\(\): Expected reduction dim|select\(\): index 0 out of range)"


def _has_no_keys(case: FmhaArgs | FmhcaArgs) -> bool:
    return not all(group.keys for group in sequence_groups(case.as_fmha()))


@rule(kernels="torch-flex")
def flex_takes_no_empty_sequence(case: FmhaArgs | FmhcaArgs, kernel: Kernel) -> XFail | None:
    """From torch 2.11, an empty sequence passes flex_attention's checks and ends in an IndexError."""
    if kernel.version("torch") < (2, 11) or not _has_no_keys(case):
        return None
    return XFail("no keys give an IndexError (seen in 2.11 and 2.13)", "error", _INDEX_ERROR)


@rule(kernels="torch-flex-compiled")
def compiled_flex_dies_without_keys(
    case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device
) -> XFail | None:
    """In torch 2.13 on a CPU, no keys end the process with SIGFPE, unless the block mask fails first."""
    if hardware.is_gpu or kernel.version("torch") < (2, 13) or not _has_no_keys(case):
        return None
    return XFail("no keys give SIGFPE (seen in 2.13)", match=f"Floating.point exception|{_INDEX_ERROR}")


@rule(kernels="torch-flex-compiled")
def compiled_flex_overruns_small_heads(
    case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device
) -> XFail | None:
    """In torch 2.13 with AVX2 and d = 8 or 16, a last tile of 8 keys is taken for 16."""
    case = case.as_fmha()
    if hardware.is_gpu or kernel.version("torch") < (2, 13) or kernel.versions["cpu"] != "AVX2":
        return None
    has_blocks = any(masking(case))  # then the scores of a short last block have room to spill into
    groups = [group for group in sequence_groups(case) if group.queries and group.keys % 16 == 8]
    if case.head_dim in (8, 16) and any(group.keys < 128 or not has_blocks for group in groups):
        return XFail("it reads and writes past a last tile of 8 keys (seen in 2.13)", match="is nan")
    return None
