"""Keeps the oracle within the device's memory."""

import os

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Kernel, Skip, first_skip, rule
from fmha_harness.cases.meaning import query_length

_BYTES_AN_ELEMENT = 10
"""The drawn values in fp32, the rounded ones, the kernel's copy and the result's."""
_FAR_BYTES = 4 * 2 << 31
"""Four 16-bit tensors of 2^31 elements each. On a CPU they are never touched, and take no memory."""


@rule(kernels="*")
def oracle_memory_rule(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> Skip | None:
    """Skips cases whose tensors would take more than three quarters of the device's memory."""
    if kernel.kind == "binary":
        return None
    case = case.as_fmha()
    queries = query_length(case)
    tokens = queries * case.num_head + case.seq_len * (case.num_kv_heads or case.num_head)
    needed = _BYTES_AN_ELEMENT * case.batch * tokens * (case.head_dim + (case.head_dim_v or case.head_dim))
    if case.mask_pattern or case.custom_mask:
        needed += (2 + case.batch * case.num_head) * queries * case.seq_len
    if case.probe == "far" and hardware.is_gpu:
        needed += _FAR_BYTES
    memory = hardware.memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return first_skip((needed > 0.75 * memory, f"it needs about {needed >> 30} GiB of {memory >> 30}"))
