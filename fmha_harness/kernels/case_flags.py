"""A case as the flags of `fmha-harness run`, and back."""

from collections.abc import Sequence

from fmha_harness.attention.precision.recipes import with_recipe
from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs

_NVIDIAS = frozenset(flag for flag in FmhaArgs.table.flags if flag.startswith("-force-"))
"""They choose among NVIDIA's kernels, and mean nothing to the oracle."""


def case_flags(case: Case) -> list[str]:
    case = case.as_fmha()
    if case.after:
        case = case._replace(after=tuple(" ".join(_ours(flags.split())) for flags in case.after))
    return _ours(case.to_flags())


def read_case(flags: Sequence[str]) -> FmhaArgs:
    case = (FmhcaArgs if "-s-kv" in flags else FmhaArgs).from_flags(flags).as_fmha()
    return with_recipe(case._replace(force_non_warp_specialization=True))  # which leaves no trace in the id


def _ours(flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if flag not in _NVIDIAS]
