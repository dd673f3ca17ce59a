"""What the bundled kernel lacks."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Kernel, Skip, first_skip, rule

_LEAST_CAPABILITY = {"fp16": 75, "fp16_fp32": 75, "bf16": 80}


@rule(kernels="*")
def bundled_kernel_rule(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> Skip | None:
    """Skips what the bundled binary lacks. On a GPU that is more; -x-cpu forces the CPU."""
    if not kernel.bundled or kernel.kind != "binary":
        return None
    case = case.as_fmha()
    gpu = hardware.is_gpu and not case.force_cpu
    least = _LEAST_CAPABILITY.get(case.precision)
    return first_skip(
        (
            case.sage_block_q or case.sage_block_k or case.sage_block_v,
            "the bundled kernel has no SageAttention",
        ),
        ((case.num_grouped_heads or 1) > 1, "the bundled kernel has no -num-grouped-heads"),
        (case.skip_softmax_threshold or case.skip_softmax_stat, "the bundled kernel has no skip-softmax"),
        (case.probe or case.mask_pattern, "this needs the oracle: name bin/libfmha.so"),
        (gpu and least is None, f"the bundled GPU path has no {case.precision}"),
        (
            gpu and hardware.compute_cap < (least or 0),
            f"the bundled GPU path has {case.precision} from sm{least}",
        ),
        (gpu and max(case.head_dim, case.head_dim_v or 0) > 256, "the bundled GPU path stops at d = 256"),
    )
