"""fp16 with fp32 accumulation, which NVIDIA's sweeps list but never run. Select with `-m fp16_fp32`."""

from fmha_harness import Sweep, combinations_fp16_fp32
from rules import (
    avoid_oom_rule,
    compute_cap_specific_rule,
    corner_case_rule,
    error_relaxation_rule,
    flash_attn_limitation_rule,
    force_non_granular_tiling,
)

test_fp16_fp32 = Sweep(
    combinations_fp16_fp32,
    variants=[[], [force_non_granular_tiling]],
    rules=[
        error_relaxation_rule,
        avoid_oom_rule,
        corner_case_rule,
        compute_cap_specific_rule,
        flash_attn_limitation_rule,
    ],
    marks="fp16_fp32",
    on_request=True,
)
