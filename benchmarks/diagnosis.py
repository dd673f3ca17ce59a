"""Scores the diagnosis on 40 faults that it was not built on. Name faults to score only those.

As under `check -x`, a fault meets the smoke tier, and its first failure is shrunk. Its name is wrong if
either case gets a wrong one, and otherwise right if either gets a right one. The right names are
model-labelled, and were fixed before the first run. After a change to the diagnosis, write new faults.
"""

import sys
from collections import Counter

from _measure import ROOT, judge

sys.path.insert(0, str(ROOT / "tests/triage"))
from unseen_faults import FAULTS
from zoo_scoring import failure, shrunk

sys.path.insert(0, str(ROOT / "tests/oracle"))
from in_process import failures

from fmha_harness.oracle.diagnosis.diagnose import diagnose
from fmha_harness.oracle.subject import Subject

RIGHT_NAMES = {
    "causal_top_left": "top_left",
    "one_masking_step": "edge_tile_seen causal_edge_tile_seen",
    "window_left_exclusive": "window_too_narrow",
    "window_right_zero": "window_ignored",
    "window_first_tile": "window_edge_tile_skipped",
    "chunks_from_first_query": "top_left",
    "causal_overrides_mask": "mask_ignored",
    "mask_head_zero": "mask_of_first_head",
    "finite_mask_value": "finite_mask empty_rows_see_all",
    "tail_scores_zero": "padding_counts",
    "query_tail_unwritten": "last_query_tile_lost",
    "head_dim_tail": "channels_dropped",
    "gqa_modulo": "kv_heads_cycled kv_head_map",
    "alibi_kv_head": "alibi_by_kv_head alibi_slopes_by_kv_head",
    "bias_batch_zero": "bias_of_first_sequence",
    "q_assumed_contiguous": "strides_ignored",
    "scale_ignored": "default_scale",
    "softcap_last": "softcap_after_mask softcap_after_alibi softcap_after_bias",
    "bias_scaled": "bias_scaled",
    "alibi_without_log2e": "alibi_in_base_2",
    "max_starts_at_zero": "max_has_a_floor",
    "masked_tile_nan": "hidden_tile_nan empty_split_nan empty_rows_nan",
    "split_remainder_lost": "split_remainder_dropped last_tile_dropped last_tile_skipped",
    "merge_exp2": "splits_in_wrong_base",
    "sink_per_split": "sink_repeated",
    "lse_base_two": "lse_in_base_2",
    "lse_without_sink": "lse_without_sink",
    "v_past_length": "reads_past_the_keys",
    "one_lookup_per_tile": "pages_assumed_in_order",
    "append_length_stale": "new_keys_unseen",
    "interleaved_ignored": "rotary_pairs",
}
"""For any other fault, every name is wrong."""
OF_THE_MASK = {
    *list(FAULTS)[:8],
    *("split_remainder_lost", "offset_from_longest", "packed_gqa_rows", "append_length_stale"),
}
"""For these, a mask that was read back is true, but does not count as the right name."""


def grade(fault):
    function = FAULTS[fault].kernel()
    subject, start = Subject(function), next(failures(function, hint=False), (None,))[0]
    if start is None:
        return "missed", []
    cases = (start, shrunk(subject, start, failure(subject, start)).case)
    names = [(diagnose(subject, case) or {}).get("cause") for case in cases]
    given = set(names) - {None} - ({"mask"} if fault in OF_THE_MASK else set())
    if given - set(RIGHT_NAMES.get(fault, "").split()):
        return "wrong", names
    return "right" if given else "described", names


def main():
    counts = Counter()
    for fault in sys.argv[1:] or FAULTS:
        verdict, names = grade(fault)
        counts[verdict] += 1
        print(f"{fault}: {verdict};", *names, flush=True)
    print(dict(counts))
    return [
        judge("wrong names", counts["wrong"], at_most=2),
        judge("right names", counts["right"], at_least=counts.total() / 2),
    ]


if __name__ == "__main__":
    sys.exit(not all(main()))
