"""What each GPU architecture has kernels for."""

from functools import lru_cache

from fmha_harness import ARCHITECTURES, Device, FmhaArgs, Kernel, KernelTable, Skip, Warn, first_skip, rule

_BEFORE_HOPPER = (70, 72, 75, 80, 86, 89)
_BLACKWELL = (100, 120)
_HOPPER_NON_FLASH_LENGTHS = (64, 128, 256, 384, 512)
_MOCK_CAPABILITY = 30
"""The value of the fixture `mock_gpu_compute_cap`: a test that uses it means to be unknown."""


@rule(kinds="binary")
def architecture_rule(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """Skips what no build can have on the GPU. `check` applies it too; the kernel table decides the rest."""
    if not gpu_compute_cap or kernel.holds(case, gpu_compute_cap):
        return None
    return _any_build(case, gpu_compute_cap)


@rule(kinds="binary")
def compute_cap_specific_rule(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """Skips what NVIDIA's older sweeps leave out on the GPU, given the build gates."""
    if gpu_compute_cap in _BEFORE_HOPPER:
        return _any_build(case, gpu_compute_cap) or _before_hopper(case, gpu_compute_cap, kernel)
    if gpu_compute_cap in _BLACKWELL:
        return _any_build(case, gpu_compute_cap)
    return _hopper(case, kernel) if gpu_compute_cap == 90 else None


def _any_build(case: FmhaArgs, cap: int) -> Skip | None:
    return first_skip(
        (cap != 90 and case.use_tma, "TMA needs sm90"),
        (cap != 90 and not case.force_non_warp_specialization, "warp specialization needs sm90"),
        (cap < 80 and case.precision != "fp16", "below sm80 there is only fp16"),
        (cap < 89 and case.precision.startswith("e4m3"), "e4m3 needs sm89"),
    )


def _is_gated(gate: str, case: FmhaArgs, cap: int, kernel: Kernel) -> bool:
    """A gate says what a build has beyond its table, so it never holds back a kernel that is listed there."""
    return not (kernel.gate(gate) or kernel.holds(case, cap))


def _before_hopper(case: FmhaArgs, cap: int, kernel: Kernel) -> Skip | None:
    non_flash_fits = case.head_dim in (16, 32, 64) and case.seq_len <= 512
    return first_skip(
        (
            case.force_non_flash_attention and not non_flash_fits,
            "non-flash needs d = 16, 32 or 64 and s <= 512",
        ),
        (cap == 89 and _is_gated("ENABLE_SM89_QMMA", case, cap, kernel), "ENABLE_SM89_QMMA is not set"),
    )


def _hopper(case: FmhaArgs, kernel: Kernel) -> Skip | None:
    s, d, precision = case.seq_len, case.head_dim, case.precision
    specialized, non_flash = not case.force_non_warp_specialization, case.force_non_flash_attention
    short = s in _HOPPER_NON_FLASH_LENGTHS
    half = precision in ("fp16", "bf16") or (precision == "fp16_fp32" and kernel.gate("ENABLE_HMMA_FP32"))
    plain_tma = d == 64 and s in (64, 128, 256) and precision not in ("bf16", "fp16_fp32")
    return first_skip(
        (_is_gated("ENABLE_SM90", case, 90, kernel), "ENABLE_SM90 is not set"),
        (precision == "bf16" and _is_gated("SM90_USE_HMMA", case, 90, kernel), "bf16 needs SM90_USE_HMMA"),
        (
            precision == "int8" and _is_gated("SM90_USE_IMMA", case, 90, kernel) and not (d == 64 and short),
            "this int8 shape needs SM90_USE_IMMA",
        ),
        (half and d not in (32, 64, 128, 256), "on sm90 these sweeps take d = 32, 64, 128 or 256"),
        (
            half and not specialized and not (non_flash and d in (32, 64) and short),
            "without warp specialization, these sweeps take only short non-flash cases with d = 32 or 64",
        ),
        (
            case.use_tma and (non_flash or not specialized) and not plain_tma,
            "outside the warp-specialized flash kernels, TMA needs fp16, d = 64 and s = 64, 128 or 256",
        ),
        (non_flash and not (d in (16, 32, 64) and short), "sm90 has no non-flash kernel of this shape"),
    )


def sm80_only(case: FmhaArgs, gpu_compute_cap: int) -> Skip | None:
    """Skips on every device but sm80."""
    return first_skip((gpu_compute_cap != 80, "needs exactly sm80"))


def sm90_only(case: FmhaArgs, gpu_compute_cap: int) -> Skip | None:
    """Skips on every device but sm90."""
    return first_skip((gpu_compute_cap != 90, "needs exactly sm90"))


def non_sm90_only(case: FmhaArgs, gpu_compute_cap: int) -> Skip | None:
    """Skips on sm90."""
    return first_skip((gpu_compute_cap == 90, "not for sm90"))


@rule(kernels="*")
def unknown_capability_rule(case: FmhaArgs, device: Device, kernel: Kernel) -> Warn | None:
    """Warns once when neither the kernel table nor a rule knows the GPU. Its cases launch all the same."""
    return _warning(device.compute_cap, kernel.host.table, kernel.nvidia) if device.is_gpu else None


@lru_cache(maxsize=64)  # it is the same for every case
def _warning(cap: int, table: KernelTable, nvidia: bool) -> Warn | None:
    if cap == _MOCK_CAPABILITY:
        return None
    unknown = "" if cap in ARCHITECTURES else f"unknown compute capability sm{cap}: "
    if nvidia and cap not in table.compute_caps:
        return Warn(
            f"{unknown}{table.name} lists no kernel for sm{cap}, so each case is probed: "
            "one that the binary has no kernel for is a skip"
        )
    return Warn(f"{unknown}no rule knows its limits, so its cases launch") if unknown else None
