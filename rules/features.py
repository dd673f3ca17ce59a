"""Steers cases to the kernels that NVIDIA's binary has."""

from functools import lru_cache

from fmha_harness import FmhaArgs, Kernel, Skip, first_skip, rule


def newer_features_rule(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel) -> Skip | None:
    """Skips chunks where NVIDIA's binary lacks them. Its kernel table says nothing of masks."""
    if not kernel.nvidia or not gpu_compute_cap:
        return None
    return first_skip((case.chunked_attention_size and gpu_compute_cap != 90, "chunks need sm90"))


@rule(kinds="binary")
def native_kernels(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel | None = None) -> FmhaArgs:
    """Picks the family that models run on: warp-specialized on sm90, else tiled, else non-tiled."""
    if case.force_non_flash_attention or case.v1 or case.force_non_granular_tiling:
        return case
    families = _families(case, gpu_compute_cap == 90)
    held = (family for family in families if kernel and kernel.holds(family, gpu_compute_cap))
    return next(held, families[0])


@lru_cache(maxsize=4)  # a plan asks about one case for each GPU in turn
def _families(case: FmhaArgs, hopper: bool) -> list[FmhaArgs]:
    specialized = [case._replace(force_non_warp_specialization=False)] if hopper else []
    return [*specialized, case, case._replace(force_non_granular_tiling=True)]


def native_head_size(case: FmhaArgs, gpu_compute_cap: int, kernel: Kernel) -> FmhaArgs | None:
    """Moves a case off the default d = 64 where the kernel table lacks that size altogether, as on sm100."""
    rows = (row for row in kernel.host.table.rows if row.compute_cap == gpu_compute_cap)
    sizes = {d for row in rows for d, dv in row.head_sizes if d == dv}
    if kernel.nvidia and case.head_dim == 64 and sizes and 64 not in sizes:
        return case._replace(head_dim=80 if 80 in sizes else min(sizes))  # older builds lack d = 72
    return None
