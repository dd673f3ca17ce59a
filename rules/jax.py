"""Faults in JAX's dot_product_attention. docs/libraries.md has a reproducer for each."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Kernel, XFail, rule, sequence_groups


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
    """On a CPU, XLA can't compile bf16 attention of one head, one query and one key; in 0.8, of either."""
    case, version = case.as_fmha(), kernel.version("jax")
    if hardware.is_gpu or (case.precision, case.num_head) != ("bf16", 1):
        return None
    groups, error = sequence_groups(case), "not supported .*BF16_BF16_F32"
    if version >= (0, 10) and (1, 1, 1) in groups:
        return XFail("a single bf16 score fails (seen in 0.10.2)", "error", error)
    if version[:2] == (0, 8) and any(count == 1 == min(queries, keys) for count, queries, keys in groups):
        return XFail(
            "a single row or column of bf16 scores fails (seen in 0.8.2)", "error", error, strict=False
        )
    return None
