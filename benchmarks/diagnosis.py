"""Scores the diagnosis on 40 faults that it was not built on. Name faults to score only those.

As under `check -x`, a fault meets the smoke tier, and its first failure is shrunk. Its name is wrong if
either case gets a wrong one, and otherwise right if either gets a right one. The right names are
model-labelled, and were fixed before the first run. After a change to the diagnosis, write new faults.
"""

import sys
from collections import Counter

from _measure import ROOT, judge

sys.path.insert(0, str(ROOT / "tests/triage"))
from _unseen_faults import FAULTS
from zoo_scoring import failure, shrunk

sys.path.insert(0, str(ROOT / "tests/oracle"))
from in_process import failures

from fmha_harness.diagnosis.diagnose import diagnose
from fmha_harness.oracle.subject import Subject

OWN_NAME = """mask_of_first_head softcap_before_scale softcap_after_mask bias_scaled alibi_signed
    lse_without_sink"""
RIGHT_NAMES = {fault: fault for fault in OWN_NAME.split()} | {
    "causal_top_left": "top_left",
    "window_one_too_narrow": "window_too_narrow",
    "window_right_dropped": "window_ignored",
    "window_zero_is_open": "window_ignored",
    "chunk_by_row": "top_left",
    "small_path_ignores_mask": "mask_ignored",
    "finite_mask_value": "finite_mask empty_rows_see_all",
    "causal_loop_ends_early": "edge_tile_skipped causal_edge_tile_skipped last_tile_skipped",
    "window_loop_starts_late": "window_edge_tile_skipped",
    "key_tail_unmasked": "padding_counts",
    "channel_tail_dropped": "channels_dropped",
    "kv_heads_cycled": "kv_heads_cycled kv_head_map",
    "bias_of_first_batch": "bias_of_first_sequence",
    "decode_default_scale": "default_scale",
    "alibi_by_kv_head": "alibi_by_kv_head alibi_slopes_by_kv_head",
    "max_starts_at_zero": "max_has_a_floor",
    "hidden_first_tile_nan": "hidden_tile_nan empty_split_nan empty_rows_nan",
    "split_remainder_dropped": "split_remainder_dropped last_tile_dropped last_tile_skipped",
    "sink_in_every_split": "sink_repeated",
    "lse_in_base_two": "lse_in_base_2",
    "empty_lse_positive": "empty_lse",
    "values_loaded_past_length": "reads_past_the_keys",
    "one_lookup_per_tile": "pages_assumed_in_order",
    "decode_ignores_window": "window_ignored",
    "empty_split_nan": "empty_split_nan empty_rows_nan",
    "rotary_q_from_zero": "rotary_top_left",
}
"""For any other fault, every name is wrong."""
OF_THE_MASK = {
    *list(FAULTS)[:9],
    *("split_remainder_dropped", "full_last_page_dropped", "diagonal_of_longest", "decode_ignores_window"),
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
