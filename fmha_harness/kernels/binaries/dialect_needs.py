"""The fields that a binary has to be told, if it is to run the case that was asked for."""

from fmha_harness.attention.features import OWNERS
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import sequence_groups

_ALWAYS_GIVEN = {"precision", "batch", "num_head", "seq_len", "head_dim", "extra_flags"}
_ONLY_NVIDIAS = {*OWNERS["use_tma"].off, "epsilon"}
"""These choose among NVIDIA's kernels, or tune its check. The attention is the same without them."""


def needed_fields(case: FmhaArgs) -> list[str]:
    """Any other field that is set counts, so a new one is refused until a dialect lists it."""
    shortened = any(group.keys != case.seq_len for group in sequence_groups(case))
    matters = {
        "min_seq_len": shortened and not case.kv_lens,
        "fix_s": case.fix_s and shortened,
        "layout": case.layout == "paged_kv",
    }
    return [
        name
        for name, value in case._asdict().items()
        if name not in _ALWAYS_GIVEN | _ONLY_NVIDIAS and matters.get(name, value != case.table.defaults[name])
    ]
