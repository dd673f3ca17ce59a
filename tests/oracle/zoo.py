"""The zoo's inhabitants. Each is a kernel by its name: `fmha-harness check tests/oracle/zoo.py:no_max`."""

from functools import partial

from zoo_kernel import dense, packed

paged = partial(packed, layout="paged")

CORRECT = {
    "prescaled": partial(dense, "rounds_scaled_q", "sums_rounded_weights", tile=80),
    "base_2": partial(dense, "rounds_scaled_q_in_base_2", "tanh_from_exp", tile=256),
    "lazy": partial(dense, "rescales_lazily", "sums_rounded_weights", "rounds_scaled_q", tile=192),
    "backwards": partial(dense, "runs_backwards", "scales_q_in_fp32", "starts_from_sink", tile=500),
    "two_passes": partial(dense, "normalises_first", "rounds_scaled_q"),
    "split_keys": partial(dense, "splits_keys", "keeps_weights", tile=1024, layout="bshd"),
    "varlen": partial(packed, "rounds_scaled_q", tile=512),
    "paged_cache": partial(paged, "clears_unseen_keys", "rescales_lazily", tile=256),
}


def _each(make, names, *also):
    return {name: partial(make, name, *also) for name in names.split()}


KINDS = {
    "masks": _each(
        dense,
        """causal_top_left causal_sees_next_key causal_hides_own_key causal_slips_on_long_keys
        causal_off_for_few_queries window_too_wide window_too_narrow window_top_left window_right_ignored
        large_window_skips_edge_tile chunks_top_left small_mask_taken_as_causal mask_rows_offset
        mask_of_first_head padded_keys_count last_partial_tile_dropped mask_adds_minus_10000 max_before_mask
        empty_row_is_nan empty_row_is_the_mean hidden_first_tile_is_nan""",
    ),
    "heads and channels": _each(
        dense,
        """kv_heads_cycled group_is_a_shift batch_shares_v only_128_channels channels_in_sixteens
        last_channel_zero v_staged_with_d""",
    ),
    "scale, softcap, ALiBi, sinks": _each(
        dense,
        """default_scale scale_in_16_bits softcap_after_mask softcap_before_scale softcap_after_alibi
        tanh_overflows alibi_slopes_recomputed alibi_top_left alibi_signed sink_is_scaled""",
    )
    | _each(dense, "sink_in_every_split", "splits_keys"),
    "range": _each(
        dense,
        """no_max max_starts_at_zero max_starts_at_minus_50000 sum_not_rescaled rescales_too_lazily
        bf16_through_fp16 flushes_small_outputs nan_becomes_zero""",
    )
    | _each(dense, "empty_splits_merge_to_nan splits_merge_without_max", "splits_keys"),
    "precision": _each(
        dense,
        """accumulates_in_16_bits sums_in_16_bits scores_in_16_bits exponent_in_16_bits log2e_to_three_digits
        truncates_output truncates_weights tf32""",
    ),
    "LSE": _each(dense, "lse_in_base_2 empty_lse_is_plus_inf lse_without_sink lse_in_16_bits"),
    "memory and state": _each(
        dense,
        """ignores_q_strides reads_past_v writes_past_out scales_q_in_place adds_to_out
        leaves_empty_rows_unwritten varies_between_calls caches_k_by_address converts_layout_only_once
        divides_by_key_count""",
    ),
    "packing and paging": _each(packed, "stops_at_an_empty_sequence assumes_equal_tile_counts")
    | _each(paged, "assumes_pages_in_order reads_unused_slots reads_past_the_table window_uses_capacity")
    | _each(paged, "reads_hidden_values", "clears_unseen_keys"),
}
FAULTS = {name: make for faults in KINDS.values() for name, make in faults.items()}

ALLOWED_ARITHMETIC = ("scores_in_16_bits", "scale_in_16_bits", "exponent_in_16_bits", "tf32")
"""Faults by default, which an allowance makes right. The first three are steps of `narrow_scores`: a kernel
that keeps its scores in the input type also scales them, and subtracts their maximum, in that type."""

HUGE_FAULTS = _each(dense, "batch_offset_in_32_bits key_index_in_16_bits large_window_exhausts_memory")
HUGE_FAULTS |= _each(paged, "page_offset_in_32_bits")
"""Only the cases with large indices show these."""

PAIRS = {
    f"{first}_and_{second}": (first, second)
    for first, second in map(
        str.split,
        """causal_sees_next_key kv_heads_cycled
        window_too_wide no_max
        ignores_q_strides causal_hides_own_key
        softcap_before_scale last_partial_tile_dropped
        alibi_signed lse_in_base_2
        sink_is_scaled only_128_channels
        mask_of_first_head default_scale
        batch_shares_v window_right_ignored
        chunks_top_left scales_q_in_place
        empty_row_is_nan alibi_slopes_recomputed
        causal_slips_on_long_keys group_is_a_shift
        max_starts_at_zero mask_rows_offset
        writes_past_out window_too_narrow
        causal_top_left tanh_overflows
        padded_keys_count lse_without_sink
        channels_in_sixteens softcap_after_mask
        bf16_through_fp16 window_top_left
        varies_between_calls alibi_top_left
        causal_off_for_few_queries v_staged_with_d
        nan_becomes_zero small_mask_taken_as_causal""".splitlines(),
    )
}
"""Two unrelated faults in one kernel."""


def __getattr__(name):
    kernels = CORRECT | FAULTS | HUGE_FAULTS | {name: partial(dense, *pair) for name, pair in PAIRS.items()}
    if name not in kernels:
        raise AttributeError(name)
    return kernels[name]()
