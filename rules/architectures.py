"""What each GPU architecture has kernels for."""

from fmha_harness import Device, FmhaArgs, Kernel, Skip, Warn, first_skip, rule
from fmha_harness.devices.catalogue import ARCHITECTURES

_BEFORE_HOPPER = (70, 72, 75, 80, 86, 89)
_HAVE_RULES = (*_BEFORE_HOPPER, 90, 100, 120, 121)
_HOPPER_NON_FLASH_LENGTHS = (64, 128, 256, 384, 512)


def compute_cap_specific_rule(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """Skips what sm70 to sm90 have no kernel for, given the build gates."""
    if gpu_compute_cap in _BEFORE_HOPPER:
        return _before_hopper(case, gpu_compute_cap, kernel)
    return _hopper(case, kernel) if gpu_compute_cap == 90 else None


def _before_hopper(case: FmhaArgs, cap: int, kernel: Kernel) -> Skip | None:
    non_flash_fits = case.head_dim in (16, 32, 64) and case.seq_len <= 512
    return first_skip(
        (case.use_tma, "TMA needs sm90"),
        (not case.force_non_warp_specialization, "warp specialization needs sm90"),
        (
            case.force_non_flash_attention and not non_flash_fits,
            "non-flash needs d = 16, 32 or 64 and s <= 512",
        ),
        (cap < 80 and case.precision != "fp16", "below sm80 there is only fp16"),
        (cap < 89 and case.precision.startswith("e4m3"), "e4m3 needs sm89"),
        (cap == 89 and not kernel.gate("ENABLE_SM89_QMMA"), "ENABLE_SM89_QMMA is not set"),
    )


def _hopper(case: FmhaArgs, kernel: Kernel) -> Skip | None:
    s, d, precision = case.seq_len, case.head_dim, case.precision
    specialized, non_flash = not case.force_non_warp_specialization, case.force_non_flash_attention
    short = s in _HOPPER_NON_FLASH_LENGTHS
    half = precision in ("fp16", "bf16") or (precision == "fp16_fp32" and kernel.gate("ENABLE_HMMA_FP32"))
    plain_tma = d == 64 and s in (64, 128, 256) and precision not in ("bf16", "fp16_fp32")
    return first_skip(
        (not kernel.gate("ENABLE_SM90"), "ENABLE_SM90 is not set"),
        (precision == "bf16" and not kernel.gate("SM90_USE_HMMA"), "bf16 needs SM90_USE_HMMA"),
        (
            precision == "int8" and not kernel.gate("SM90_USE_IMMA") and not (d == 64 and short),
            "this int8 shape needs SM90_USE_IMMA",
        ),
        (half and d not in (32, 64, 128, 256), "sm90 has d = 32, 64, 128 or 256"),
        (
            half and not specialized and not (non_flash and d in (32, 64) and short),
            "without warp specialization, sm90 has only short non-flash kernels with d = 32 or 64",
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
    """Warns when no rule knows the GPU's limits. Its cases are launched all the same."""
    if device.is_gpu and device.compute_cap not in (_HAVE_RULES if kernel.nvidia else ARCHITECTURES):
        return Warn(
            f"unknown compute capability {device.arch}: no rule knows its limits, so its cases launch"
        )
    return None
