"""The nine self-attention sweeps: 9,592 pairs of case and variant. Select them with `-m fmha`."""

from functools import partial

import fmha_harness as fmha
from rules import (
    avoid_oom_rule,
    causal_mask,
    compute_cap_specific_rule,
    corner_case_rule,
    error_relaxation_rule,
    flash_attn_limitation_rule,
    force_non_flash_attention,
    force_non_granular_tiling,
    grouped_query_attention,
    multi_query_attention,
    non_flash_attn_limitation_rule,
    non_sm90_only,
    pad_s,
    sm80_only,
    v1,
    war_cublas_sm89_fp8_not_supported,
)

sweep = partial(fmha.Sweep, marks="fmha", on_request=True)

# Here they stand for the limits of NVIDIA's kernels, which bind no Python kernel or library.
SM80_ONLY, NON_SM90_ONLY = map(fmha.rule(kinds="binary"), (sm80_only, non_sm90_only))

PLAIN = []
NON_TILED = [force_non_granular_tiling]
MQA = [causal_mask, multi_query_attention, pad_s]
GQA = [causal_mask, grouped_query_attention]
NON_FLASH = [force_non_flash_attention]

KERNEL_EXISTS = [corner_case_rule, compute_cap_specific_rule]
FULL = [error_relaxation_rule, avoid_oom_rule, KERNEL_EXISTS, flash_attn_limitation_rule]
FLASH = [error_relaxation_rule, KERNEL_EXISTS, flash_attn_limitation_rule]
CLASSIC = [NON_SM90_ONLY, error_relaxation_rule, KERNEL_EXISTS, non_flash_attn_limitation_rule]

test_fp16 = sweep(fmha.combinations_fp16, variants=[PLAIN, NON_TILED], rules=FULL)
test_bf16 = sweep(fmha.combinations_bf16, variants=[PLAIN, NON_TILED], rules=FULL)
test_flash_extended_fp16 = sweep(
    fmha.reduced2x_combinations_fp16,
    variants=[PLAIN, NON_TILED, MQA, GQA, NON_TILED + MQA, NON_TILED + GQA],
    rules=FLASH,
)
test_flash_extended_bf16 = sweep(
    fmha.reduced2x_combinations_bf16, variants=[PLAIN, NON_TILED, MQA, NON_TILED + MQA], rules=FLASH
)
test_classic_extended_fp16 = sweep(
    fmha.reduced2x_combinations_fp16, variants=[NON_FLASH, NON_FLASH + MQA, [v1]], rules=CLASSIC
)
test_classic_extended_bf16 = sweep(
    fmha.reduced2x_combinations_bf16, variants=[NON_FLASH, NON_FLASH + MQA], rules=CLASSIC
)
test_int8 = sweep(fmha.combinations_int8, rules=[avoid_oom_rule, KERNEL_EXISTS])
test_int8_interleaved = sweep(fmha.combinations_int8_interleaved, rules=[SM80_ONLY])
test_e4m3 = sweep(
    fmha.combinations_e4m3, rules=[war_cublas_sm89_fp8_not_supported, compute_cap_specific_rule]
)
