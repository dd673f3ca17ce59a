"""Shrinks and diagnoses the zoo's faults in one process. The benchmark takes all of them, the tests a few."""

import sys
from pathlib import Path

import torch

from fmha_harness import FmhaArgs
from fmha_harness.cases.geometry import query_length, sequence_groups
from fmha_harness.kernels.worker.execute import execute
from fmha_harness.oracle.subject import Subject
from fmha_harness.search.axes import heads, lengths, ragged
from fmha_harness.shrink.reason import signature
from fmha_harness.shrink.search import shrink

sys.path.insert(0, str(Path(__file__).parents[1] / "oracle"))
import zoo
import zoo_serving  # noqa: F401 - for the tests, which get the path from here

torch.set_num_threads(1)


def _case(shape, **fields):
    return FmhaArgs(**{"precision": "bf16", "head_dim": 40, "num_head": 2} | shape | fields)


WIDE, TALL = lengths(70, 203, 2), lengths(150, 77, 2)
STARTS = [
    _case(WIDE, causal=True, scale_bmm1=0.3, save_softmax=True, sinks=True, **heads(6, 2)),
    _case(TALL, window=(17, 40), softcap=1.0, alibi_non_causal=True, precision="fp16_fp32"),
    _case(TALL, causal=True, save_softmax=True),
    _case(WIDE, chunk_size=48, mask_pattern="empty_rows", head_dim=192, head_dim_v=128),
    _case(lengths(3, 2100), causal=True, precision="fp16_fp32"),
    _case(lengths(5, 1100), window=(700, 100), mask_pattern="random"),
    _case(lengths(129, 129), precision="fp32"),
    _case(ragged((0, 0), (1, 1), (129, 129), (0, 5), (5, 0))),
    _case(lengths(33, 300), softcap=30.0, scale_bmm1=1.0, precision="fp16_fp32", **heads(1)),
    _case(lengths(9, 99), probe="nan_query"),
    _case(lengths(9, 99), probe="masked_nan", window=(17, 0)),
]
"""Between them, these bring out nearly every fault, at a fraction of the cost of a tier."""

OWN_NAME = """causal_sees_next_key causal_hides_own_key window_too_wide window_too_narrow mask_of_first_head
    max_before_mask kv_heads_cycled default_scale softcap_after_mask softcap_before_scale softcap_after_alibi
    tanh_overflows alibi_slopes_recomputed alibi_top_left alibi_signed lse_in_base_2 lse_without_sink"""
RIGHT_NAMES = {fault: {fault} for fault in OWN_NAME.split()} | {
    "causal_top_left": {"top_left"},
    "window_top_left": {"top_left"},
    "chunks_top_left": {"top_left"},
    "causal_slips_on_long_keys": {"causal_sees_next_key"},
    "causal_off_for_few_queries": {"causal_ignored"},
    "window_right_ignored": {"window_ignored"},
    "large_window_skips_edge_tile": {"mask", "window_edge_tile_skipped"},
    "small_mask_taken_as_causal": {"mask", "mask_ignored", "mask_taken_as_causal"},
    "mask_rows_offset": {"mask"},
    "padded_keys_count": {"padding_counts"},
    "last_partial_tile_dropped": {"last_tile_dropped"},
    "mask_adds_minus_10000": {"finite_mask"},
    "empty_row_is_nan": {"empty_rows_nan"},
    "empty_row_is_the_mean": {"empty_rows_see_all"},
    "hidden_first_tile_is_nan": {"hidden_tile_nan", "empty_rows_nan"},
    "group_is_a_shift": {"kv_head_map"},
    "batch_shares_v": {"batch_shared"},
    "only_128_channels": {"channels_dropped"},
    "channels_in_sixteens": {"channels_dropped", "scores_zero"},
    "last_channel_zero": {"channels_zero"},
    "v_staged_with_d": {"channels_rotated"},
    "scale_in_16_bits": {"scale_rounded"},
    "sink_is_scaled": {"sink_scaled"},
    "sink_in_every_split": {"sink_repeated"},
    "empty_splits_merge_to_nan": {"empty_rows_nan"},
    "no_max": {"no_max"},
    "splits_merge_without_max": {"no_max"},
    "max_starts_at_zero": {"max_has_a_floor"},
    "max_starts_at_minus_50000": {"max_has_a_floor"},
    "sum_not_rescaled": {"sum_not_rescaled"},
    "empty_lse_is_plus_inf": {"empty_lse"},
    "ignores_q_strides": {"strides_ignored"},
    "reads_past_v": {"reads_past_the_keys"},
    "reads_unused_slots": {"reads_past_the_keys"},
    "assumes_pages_in_order": {"pages_assumed_in_order"},
    "leaves_empty_rows_unwritten": {"empty_rows_nan"},
    "stops_at_an_empty_sequence": {"mask", "all_zeros"},
    "assumes_equal_tile_counts": {"mask"},
    "window_uses_capacity": {"mask"},
}
"""The causes that describe each fault truly. For a fault that is not here, any cause is a wrong one."""


def is_wrong(fault, cause):
    """A mask that was read back is a true, if lesser, account of any fault of the mask."""
    lesser = {"mask"} if fault in zoo.KINDS["masks"] else set()
    return cause is not None and cause not in RIGHT_NAMES.get(fault, set()) | lesser


def subject_of(fault):
    return Subject(zoo.FAULTS[fault]())


def failure(subject, case):
    """The way in which the case fails: None if it is refused, and False if it passes."""
    if subject.refusal(case):
        return None
    answer = execute(subject, case.to_flags())
    return bool(answer.code) and signature(answer.reading.outcome, answer.reading.message, answer.fault)


def shrunk(subject, case, way):
    return shrink(case, lambda candidate: (found := failure(subject, candidate)) and found == way, budget=99)


def length(case):
    return max(max(group.queries, group.keys) for group in sequence_groups(case))


def cut_to(case, most):
    """Cases with the features of this one, whose longer side has this length, as far as they are cheap."""
    plain = case._replace(q_lens=None, kv_lens=None, seq_len_q=None, layout="packed_qkv")
    shorter = {1, 2, most - 1, min(query_length(case), case.seq_len)}
    shapes = [(most, most), *(pair for n in shorter if 0 < n < most for pair in ((n, most), (most, n)))]
    cheap = [shape for shape in shapes if shape[0] * shape[1] <= 1 << 14]
    return [plain._replace(**lengths(*shape, case.batch)) for shape in cheap]
