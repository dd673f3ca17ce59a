"""The tolerance of a binary's own check."""

from fmha_harness import FmhaArgs, rule


def error_relaxation_rule(case: FmhaArgs) -> list[str] | None:
    """Widens -epsilon for bf16, long sequences and d = 512, unless the case sets its own."""
    if case.epsilon is not None:
        return None
    steps = (
        (case.precision == "bf16", "0.025"),
        (case.seq_len >= 8192, "0.022"),
        (case.seq_len >= 512 or case.head_dim == 512, "0.02"),
    )
    return next((["-epsilon", epsilon] for applies, epsilon in steps if applies), None)


@rule(kinds="binary")
def war_cublas_sm89_fp8_not_supported(case: FmhaArgs, gpu_compute_cap: int) -> list[str] | None:
    """Turns the check off for e4m3 on sm89, where it lacks cuBLAS support. Such a case is `unverified`."""
    return ["-skip-checks"] if case.precision == "e4m3" and gpu_compute_cap == 89 else None
