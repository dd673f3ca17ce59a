"""The kernels of the stock table that a build may lack. A build has all of a group of them, or none."""

from collections.abc import Callable, Collection
from functools import cache
from typing import NamedTuple

from fmha_harness.cases.args import Case, FmhaArgs
from fmha_harness.kernels.stock.table import HeadSize, Row, head_size, read_table, size_name

OPTIONAL_RULE = "optional_kernels"
_SHORT_AND_UNCHECKED = ("-s", "64", "-min-s", "64", "-skip-checks")


class OptionalGroup(NamedTuple):
    reason: str
    """Why a build lacks these kernels."""
    gate: str | None = None


def groups_of(row: Row, size: HeadSize) -> list[OptionalGroup]:
    cap, family = row.compute_cap, row.family
    is_e4m3 = family.type.startswith("e4m3")
    gates = (
        ("ENABLE_SM100", cap == 100),
        ("ENABLE_SM120", cap == 120),
        ("ENABLE_SM89_QMMA", cap == 89 and is_e4m3),
        ("ENABLE_HMMA_FP32", family.type == "fp16_fp32"),
    )
    later = (
        (f"d = {size_name(size)}", cap == 100 and size == (72, 72)),
        (
            f"{family.layout} e4m3 with bf16 output at d = 64 or 128",
            cap == 120 and is_e4m3 and family.output == "bf16" and size in ((64, 64), (128, 128)),
        ),
    )
    return [
        *(OptionalGroup(f"the build was made without {gate}", gate) for gate, applies in gates if applies),
        *(OptionalGroup(f"the build is of a release without {what}") for what, applies in later if applies),
    ]


class OptionalKernels:
    """Finds out which groups one build has, by asking it for their kernels."""

    def __init__(self, gates: Collection[str]) -> None:
        """The user says that the build has the kernels of these gates, so it may not lack them."""
        self._gates = gates
        self._has: dict[tuple[int, OptionalGroup], bool] = {}

    def excuse(self, case: Case, compute_cap: int, has_kernel: Callable[[FmhaArgs], bool]) -> str | None:
        """Why the build has no kernel for the case, if it lacks a whole group that the kernel is in."""
        for row in read_table().find(case, compute_cap):
            for group in groups_of(row, head_size(case.as_fmha())):
                if group.gate in self._gates:
                    continue
                if (compute_cap, group) not in self._has:
                    self._has[compute_cap, group] = any(map(has_kernel, _samples(group, compute_cap)))
                if not self._has[compute_cap, group]:
                    return group.reason
        return None


@cache
def _samples(group: OptionalGroup, compute_cap: int) -> list[FmhaArgs]:
    """The group's first and last kernel in each row."""
    cases: list[FmhaArgs] = []
    for row in read_table().rows:
        sizes = [size for size in row.head_sizes if group in groups_of(row, size)]
        if row.compute_cap == compute_cap:
            cases += map(row.family.case, dict.fromkeys(sizes[:1] + sizes[-1:]))
    return [case.with_flags(_SHORT_AND_UNCHECKED) for case in cases]
