"""The features that a case exercises: its precision, layout and head size, and each flag with an effect."""

from functools import lru_cache

from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import OWNERS
from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cases.fields import LAYOUT, PRECISION

_SIZES = ("seq_len", "min_seq_len", "head_dim", "batch", "num_head")
_OPTIONAL = {
    name: (index, default)
    for index, (name, default) in enumerate(FmhaArgs.table.defaults.items())
    if name not in (*_SIZES, "precision", "layout") and OWNERS[name].role is not Role.RUN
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
        _NAMES.get(name, name)
        for name, (index, default) in _OPTIONAL.items()
        if case[index] != default and OWNERS[name].has_effect(case)
    )
    return frozenset({*plain, case.layout, *chosen})
