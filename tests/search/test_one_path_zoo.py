"""The tiers catch the zoo's one-path faults. Each meets only the cases that could reach its path."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "oracle"))
import zoo_paths
import zoo_paths_unseen
from in_process import first_failure, tier_of
from zoo_bases import BASES, Shape

from fmha_harness.cases.geometry import flops, query_length, sequence_groups
from fmha_harness.contract.limits import needed_parameters

FAULTS = zoo_paths.FAULTS | zoo_paths_unseen.FAULTS
BEYOND_SMOKE = (
    "sixteen_pages_with_a_tail",
    "window_partitions_of_the_longest",
    "one_masked_tile_for_whole_keys",
)
"""The smoke tier misses these, and the standard tier catches them."""
_UNTOUCHED = object()


class Outline:
    """Stands in for a call, with no tensors. A dispatcher that only runs it has taken the right path."""

    def __init__(self, case):
        kv_heads = case.num_kv_heads or case.num_head
        sizes = (case.batch, kv_heads, case.num_head // kv_heads, query_length(case), case.seq_len)
        self.shape = Shape(*sizes, case.head_dim, case.tokens_per_block or 0)
        groups = [group for group in sequence_groups(case) for _ in range(group.sequences)]
        self.query_lengths, self.key_lengths = [g.queries for g in groups], [g.keys for g in groups]
        self._on = needed_parameters(case)

    def __getattr__(self, name):
        if name not in ("causal", "window", "softcap", "sinks", "return_lse", "mask"):
            raise AttributeError(name)
        return True if name in self._on else None

    def changed(self, **changes):
        raise TypeError("it has left the right path")

    def run(self):
        return _UNTOUCHED, _UNTOUCHED


def may_show(fault, case):
    if len(fault.witness) > 1:
        return bool(case.after)
    try:
        return tuple(fault.dispatch(Outline(case))) != (_UNTOUCHED, _UNTOUCHED)
    except (AttributeError, TypeError):
        return True


def suspicious(fault, name="smoke"):
    cases = tier_of(BASES[fault.base].kernel(), name, **BASES[fault.base].fixed)
    return sorted((case for case in cases if may_show(fault, case)), key=lambda case: flops(case) > 3e8)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_tier_catches(name):
    fault = FAULTS[name]
    cases = suspicious(fault, "standard" if name in BEYOND_SMOKE else "smoke")
    answer = first_failure(name, fault.kernel(), cases)
    assert answer.reading.outcome in ("mismatch", "sanitizer"), answer.stderr
