"""Sliding windows, around the tile sizes. Select with `-m sliding_window`."""

from fmha_harness import Sweep, grid
from rules import (
    architecture_rule,
    checker_rule,
    error_relaxation_rule,
    grouped_query_attention,
    native_kernels,
    sliding_window_rule,
)


def windows():
    return grid(
        seq_len=[128, 512, 2048],
        head_dim=[64, 128],
        batch=3,
        num_head=4,
        precision=["fp16", "bf16"],
        sliding_window_size=[1, 2, 54, 63, 64, 65, 127, 128, 129, 511],
        bidirectional=[False, True],
    )


test_sliding_window = Sweep(
    windows,
    variants=[[], [grouped_query_attention]],
    rules=[sliding_window_rule, native_kernels, error_relaxation_rule, checker_rule, architecture_rule],
    marks="sliding_window",
    on_request=True,
)
