"""The zoo's training kernels, by name: `fmha-harness check --backward tests/oracle/zoo_backward.py:plain`."""

from functools import partial

from zoo_backward_kernel import training

CORRECT = {
    "plain": partial(training, "compares_bytes"),
    "prescaled_q": partial(
        training, "rounds_scaled_q", "sums_rounded_weights", "ds_from_rounded_weights", "scales_ds_first",
        "rounds_each_head", "takes_a_seed", tile=48,
    ),
    "prescaled_k": partial(training, "rounds_scaled_k", "tanh_from_exp", "rounds_each_head", layout="bshd"),
    "like_autograd": partial(training, "rounds_dp", "delta_from_weights", "rounds_the_factor", tile=512),
    "atomics": partial(
        training, "sums_in_any_order", "keeps_weights", "keeps_wide_output", deterministic_backward=False
    ),
    "varlen": partial(training, "rounds_scaled_q_in_base_2", tile=128, layout="thd"),
}  # fmt: skip

# Each fault, and the kind of finding that must name it.
_BACKWARD = {
    "dq": """delta_left_out delta_of_128_channels softcap_not_differentiated backward_without_alibi
        backward_causal_top_left backward_window_too_wide hidden_keys_leak empty_rows_give_nan
        padded_keys_overflow masks_by_multiplying ignores_do_strides ds_through_fp16 lse_saved_in_16_bits""",
    "dk": """dk_not_scaled last_query_tile_skipped group_overwrites group_is_averaged group_gradients_cycled
        keys_without_queries_unwritten""",
    "dv": "unseen_keys_unwritten gradients_summed_in_16_bits",
    "dsinks": "sinks_get_no_gradient sinks_gradient_of_first_sequence",
    "guard": "writes_past_do",
    "input": "uses_do_as_scratch",
    "repeat": "dq_buffer_not_cleared caches_do_by_address sums_in_any_order",
}
_DROPOUT = {
    "dropout": """keeps_at_the_drop_rate rate_slightly_high heads_share_a_mask sequences_share_a_mask
        mask_repeats_each_tile heads_are_one_draw_apart ignores_the_seed constant_seed
        generator_not_advanced""",
    "value": "kept_weights_not_scaled renormalises_after_dropout",
    "dq": "backward_draws_again backward_mask_wraps backward_factor_missing dp_ignores_the_mask",
    "dv": "dv_ignores_the_mask",
}
BACKWARD_FAULTS, DROPOUT_FAULTS = (
    {name: kind for kind, names in table.items() for name in names.split()} for table in (_BACKWARD, _DROPOUT)
)


def __getattr__(name):
    if name in CORRECT:
        return CORRECT[name]()
    if name in BACKWARD_FAULTS | DROPOUT_FAULTS:
        return training(name)
    raise AttributeError(name)
