"""Keeps sweeps that were sized for a GPU from stalling a CPU."""

from fmha_harness import Device, FmhaArgs, FmhcaArgs, Skip, flops, rule


@rule(kernels="*")
def cpu_budget_rule(case: FmhaArgs | FmhcaArgs, hardware: Device, cpu_budget: float) -> Skip | None:
    """On a CPU, skips cases above the budget of work (--fmha-cpu-budget, in GFLOP)."""
    if not (hardware.is_cpu or case.force_cpu) or flops(case) <= cpu_budget * 1e9:
        return None
    return Skip(f"above the CPU budget of {cpu_budget:g} GFLOP a case; --fmha-cpu-budget none lifts it")
