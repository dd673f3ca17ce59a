"""What a stock build of NVIDIA's binary holds on Blackwell. From its generator's filter; not run on a GPU."""

from fmha_harness import FmhaArgs, FmhcaArgs, Kernel, Skip, first_skip, rule

_MLA_SHAPES = {(576, 512, "paged_kv"), (192, 128, "separate_q_k_v")}


@rule(kernels="*")
def sm100_stock_build_rule(case: FmhaArgs | FmhcaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """On sm100, NVIDIA's binary has flash kernels for d = 72 or 80, and for MLA."""
    if not kernel.nvidia or gpu_compute_cap != 100:
        return None
    problem = case.as_fmha()
    return _any_stock_build(case, kernel, "ENABLE_SM100") or first_skip(
        (problem.head_dim not in (72, 80) and not _is_mla(problem), "sm100 has only d = 72 or 80, and MLA"),
        (problem.precision.startswith("e4m3") and not _is_mla(problem), "sm100 has e4m3 only for MLA"),
    )


@rule(kernels="*")
def sm120_stock_build_rule(case: FmhaArgs | FmhcaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """On sm120 and sm121, NVIDIA's binary has flash kernels for d up to 256, and for MLA."""
    if not kernel.nvidia or gpu_compute_cap not in (120, 121):
        return None
    problem = case.as_fmha()
    return _any_stock_build(case, kernel, "ENABLE_SM120") or first_skip(
        (problem.head_dim > 256 and not _is_mla(problem), "above d = 256, sm120 has only MLA"),
    )


def _any_stock_build(case: FmhaArgs | FmhcaArgs, kernel: Kernel, gate: str) -> Skip | None:
    if isinstance(case, FmhcaArgs):
        return Skip("stock builds have no cross-attention kernels")
    return first_skip(
        (not kernel.gate(gate), f"{gate} is not set"),
        (case.v1 or case.force_non_flash_attention, "stock builds have only version 2 flash kernels"),
        (case.precision == "int8", "stock builds have no int8 kernels"),
        (case.use_tma or not case.force_non_warp_specialization, "TMA and warp specialization are for sm90"),
        (case.softcap and case.head_dim not in (128, 256), "softcap needs d = 128 or 256"),
        (case.sage_block_q or case.sage_block_k or case.sage_block_v, "SageAttention needs sm89 or sm90"),
    )


def _is_mla(case: FmhaArgs) -> bool:
    return (case.head_dim, case.head_dim_v, case.layout) in _MLA_SHAPES
