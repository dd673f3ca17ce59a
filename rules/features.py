"""The GPUs on which NVIDIA's binary has its newer features."""

from fmha_harness import FmhaArgs, Kernel, Skip, first_skip


def newer_features_rule(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """Skips e4m3, chunks, MLA and SageAttention where NVIDIA's binary lacks them."""
    if not kernel.nvidia or not gpu_compute_cap:
        return None
    cap, e4m3 = gpu_compute_cap, case.precision.startswith("e4m3")
    sage = case.sage_block_q or case.sage_block_k or case.sage_block_v
    return first_skip(
        (cap < 80, "these features need sm80"),
        (e4m3 and cap < 89, "e4m3 needs sm89"),
        (e4m3 and case.head_dim % 16, "e4m3 needs d to be a multiple of 16"),
        (e4m3 and cap == 89 and not kernel.gate("ENABLE_SM89_QMMA"), "ENABLE_SM89_QMMA is not set"),
        (
            e4m3 and cap == 89 and (case.seq_len_q == 63 or case.softcap),
            "sm89 e4m3 lacks s-q = 63 and softcap",
        ),
        (case.chunked_attention_size and cap != 90, "chunks need sm90"),
        (case.head_dim_v not in (None, case.head_dim) and cap < 90, "MLA needs sm90"),
        (sage and cap != 89, "these SageAttention blocks are for sm89"),
        (cap == 90 and not kernel.gate("ENABLE_SM90"), "ENABLE_SM90 is not set"),
    )


def native_kernels(case: FmhaArgs, gpu_compute_cap: int) -> FmhaArgs:
    """Picks the family that the GPU has: warp-specialized on sm90, and non-tiled for e4m3 on sm89."""
    if gpu_compute_cap == 90 and not (case.force_non_flash_attention or case.v1):
        return case._replace(force_non_warp_specialization=False)
    if gpu_compute_cap == 89 and case.precision.startswith("e4m3"):
        return case._replace(force_non_granular_tiling=True)
    return case
