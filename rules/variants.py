"""Rules that turn a case into a variant of itself."""

from fmha_harness import CaseError, FmhaArgs


def causal_mask(case: FmhaArgs) -> list[str]:
    """Adds -causal-mask."""
    return ["-causal-mask"]


def multi_query_attention(case: FmhaArgs) -> list[str]:
    """Gives all query heads one KV head."""
    return ["-multi-query-attention"]


def grouped_query_attention(case: FmhaArgs) -> list[str]:
    """Gives each two query heads one KV head."""
    if case.num_head % 2:
        raise CaseError(f"num_head={case.num_head} must be even")
    return ["-grouped-query-attention", str(case.num_head // 2)]


def pad_s(case: FmhaArgs) -> list[str]:
    """Adds -pad-s."""
    return ["-pad-s"]


def v1(case: FmhaArgs) -> list[str]:
    """Adds -v1."""
    return ["-v1"]


def force_non_granular_tiling(case: FmhaArgs) -> list[str]:
    """Adds -force-non-granular-tiling."""
    return ["-force-non-granular-tiling"]


def force_non_flash_attention(case: FmhaArgs) -> list[str]:
    """Adds -force-non-flash-attention."""
    return ["-force-non-flash-attention"]


def warmup_runs(case: FmhaArgs) -> list[str]:
    """Adds one warm-up run."""
    return ["-warm-up-runs", "1"]
