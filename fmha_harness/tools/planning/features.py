"""The features that a case exercises: its precision, its layout, its head size and each flag that it sets."""

from functools import lru_cache

from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cases.fields import LAYOUT, PRECISION

_SIZES = ("seq_len", "min_seq_len", "head_dim", "batch", "num_head")
_NOT_OF_THE_KERNEL = (
    "runs warm_up_runs epsilon skip_checks seed probe force_cpu torch_device extra_flags "
    "ones ones_q ones_k ones_v range_q range_k range_v scale_q scale_k scale_v"
)
_OPTIONAL = {
    name: (index, default)
    for index, (name, default) in enumerate(FmhaArgs.table.defaults.items())
    if name not in (*_SIZES, "precision", "layout", *_NOT_OF_THE_KERNEL.split())
}
_NAMES = {"force_non_warp_specialization": "warp_specialization"}
"""Its default is true, so the feature is the opposite."""
_CROSS = "cross_attention"

KNOWN_FEATURES = frozenset({*PRECISION.flags, *LAYOUT.flags, *(_NAMES.get(n, n) for n in _OPTIONAL), _CROSS})


@lru_cache(maxsize=16)
def features(case: Case) -> frozenset[str]:
    plain = {case.precision, f"d={case.head_dim}"}
    if isinstance(case, FmhcaArgs):
        return frozenset({*plain, _CROSS})
    chosen = (
        _NAMES.get(name, name) for name, (index, default) in _OPTIONAL.items() if case[index] != default
    )
    return frozenset({*plain, case.layout, *chosen})
