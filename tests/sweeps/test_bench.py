"""Shapes for timing. Select with `-m bench`; each case's time is in the report."""

from functools import partial

from fmha_harness import Sweep, combinations_fp16_bench, combinations_fp16_sd_bench
from rules import error_relaxation_rule, force_non_granular_tiling, warmup_runs

sweep = partial(
    Sweep,
    variants=[[], [force_non_granular_tiling]],
    rules=[error_relaxation_rule, warmup_runs],
    marks="bench",
    on_request=True,
)

test_fp16_bench = sweep(combinations_fp16_bench)
test_fp16_sd_bench = sweep(combinations_fp16_sd_bench)
