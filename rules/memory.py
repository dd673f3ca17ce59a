"""Keeps a case within the device's memory."""

from fmha_harness import HOST_MEMORY, Device, FmhaArgs, FmhcaArgs, Kernel, Skip, query_length, rule

_BYTES_AN_ELEMENT = {"binary": 1, "python": 10, "library": 10}
"""The least that a binary needs. The oracle has the drawn values, the rounded ones and a guarded copy."""
_FAR_BYTES = {"far": 4 * 2 << 31, "farther": 4 * 2 << 32}
"""Four 16-bit tensors of 2^31 or 2^32 elements each. On a CPU they are never touched, and take no memory."""


@rule(kernels="*")
def device_memory_rule(
    case: FmhaArgs | FmhcaArgs, kernel: Kernel, device: Device, hardware: Device
) -> Skip | None:
    """Skips cases whose tensors would take more than three quarters of the device's memory."""
    case = case.as_fmha()
    queries = query_length(case)
    tokens = queries * case.num_head + case.seq_len * (case.num_kv_heads or case.num_head)
    needed = (
        _BYTES_AN_ELEMENT[kernel.kind]
        * case.batch
        * tokens
        * (case.head_dim + (case.head_dim_v or case.head_dim))
    )
    if case.backward:  # dO, and the gradients of repeated calls
        needed *= 2
    if kernel.kind != "binary" and (case.mask_pattern or case.custom_mask):
        needed += (2 + case.batch * case.num_head) * queries * case.seq_len
    if case.probe and not hardware.is_cpu:
        needed += _FAR_BYTES.get(case.probe, 0)
    # A dry run's decisions must not depend on the machine that makes them.
    for memory in (device.memory, None if kernel.dry_run else hardware.memory or HOST_MEMORY):
        if memory and needed > 0.75 * memory:
            return Skip(f"it needs about {needed >> 30} GiB of {memory >> 30}")
    return None
