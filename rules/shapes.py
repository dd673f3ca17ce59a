"""Shapes that NVIDIA's kernels, or the check in its binary, can't take."""

from fmha_harness import Device, FmhaArgs, Skip, first_skip, rule, stock

_MISSING_HEAD_DIMS = {16: {64}, 32: {16, 32, 64}, 64: {16, 32}, 96: {16, 32}, 192: {16, 32, 64}, 384: {16}}
_MEMORY_LIMIT = 4 << 30


@rule(kinds="binary")
def corner_case_rule(case: FmhaArgs) -> Skip | None:
    """Skips the pairs of length and head size for which no kernel is generated."""
    s, d, int8 = case.seq_len, case.head_dim, case.precision == "int8"
    return first_skip(
        (d in _MISSING_HEAD_DIMS.get(s, ()), f"no kernel has s = {s} with d = {d}"),
        ((s, d) == (384, 32) and not int8, "only int8 has s = 384 with d = 32"),
        (int8 and (s == 32 or d > 64), "int8 has neither s = 32 nor d above 64"),
    )


@rule(kinds="binary")
def avoid_oom_rule(case: FmhaArgs, device: Device | None = None) -> Skip | None:
    """Skips cases in which a buffer of the binary's check would be above 4 GiB, or the device's memory."""
    element = 1 if case.precision == "int8" else 2
    rows = case.batch * case.num_head * case.seq_len
    limit = device.memory if device and device.memory and device.memory < _MEMORY_LIMIT else _MEMORY_LIMIT
    if element * rows * case.seq_len > limit or element * rows * 4 * case.head_dim > limit:
        return Skip(f"the check needs a buffer above {limit >> 30} GiB")
    return None


@rule(kinds="binary")
def flash_attn_limitation_rule(case: FmhaArgs, gpu_compute_cap: int) -> Skip | None:
    """Skips what the flash kernels lack."""
    d = case.head_dim
    return first_skip(
        (case.precision == "int8" and case.seq_len >= 1024, "int8 has no flash kernel for s from 1024"),
        (gpu_compute_cap == 70 and not 16 < d <= 128, "sm70 needs d above 16 and at most 128"),
        (gpu_compute_cap in (75, 89) and d > 256, "sm75 and sm89 have no d above 256"),
    )


@rule(kinds="binary")
def non_flash_attn_limitation_rule(case: FmhaArgs, gpu_compute_cap: int) -> Skip | None:
    """Skips what the non-flash kernels lack."""
    s = case.seq_len
    return first_skip(
        (s > 512, "non-flash kernels stop at s = 512"),
        (case.head_dim not in (16, 32, 64), "non-flash kernels have d = 16, 32 or 64"),
        (0 < gpu_compute_cap < 80 and s == 512, "non-flash kernels have s = 512 only from sm80"),
        (gpu_compute_cap == 75 and s == 96, "sm75 has no non-flash kernel for s = 96"),
    )


@rule(kinds="binary")
def host_softmax_limitation_rule(case: FmhaArgs) -> Skip | None:
    """Skips lengths for which the binary's check has no softmax."""
    return first_skip((case.seq_len not in stock.LENGTHS, f"the check has no softmax for s = {case.seq_len}"))


def sliding_window_rule(case: FmhaArgs) -> Skip | None:
    """Skips windows that the kernels can't apply, and those that would hide no key."""
    if case.sliding_window_size is None:
        return None
    return first_skip(
        (case.force_non_flash_attention or case.v1, "non-flash kernels have no sliding window"),
        (case.precision == "int8", "int8 kernels have no sliding window"),
        (case.sliding_window_size >= case.seq_len, "a window of s keys or more tests nothing"),
    )
