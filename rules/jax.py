"""Faults in JAX's dot_product_attention. docs/libraries.md has a reproducer for each."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Kernel, XFail, rule
from fmha_harness.cases.geometry import sequence_groups


@rule(kernels="jax")
def jax_compiles_no_fp16(case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device) -> XFail | None:
    """JAX falls back from an fp16 matmul that a CPU lacks, but under `jit` the error comes too late."""
    if hardware.is_gpu or kernel.version("jax") < (0, 8) or not case.precision.startswith("fp16"):
        return None
    return XFail("fp16 fails under jit (seen in 0.8 and 0.10)", "error", "'F16_F16_F32' is not supported")


@rule(kernels="jax")
def jax_compiles_no_single_score(
    case: FmhaArgs | FmhcaArgs, kernel: Kernel, hardware: Device
) -> XFail | None:
    """In JAX 0.10 on a CPU, XLA can't compile bf16 attention of one query, one key and one head."""
    case = case.as_fmha()
    if hardware.is_gpu or kernel.version("jax") < (0, 10) or (case.precision, case.num_head) != ("bf16", 1):
        return None
    if (1, 1, 1) in sequence_groups(case):
        return XFail("a single bf16 score fails (seen in 0.10.2)", "error", "not supported .*BF16_BF16_F32")
    return None
