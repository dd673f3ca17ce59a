"""What a case's line of the report says of the Triton kernels that it launched."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, TypedDict

Configuration = Literal["offered", "ran", "too large"]
"""What became of one of an autotuner's. One that is too large does not compile, or not fit the GPU."""


class _Comparisons(TypedDict, total=False):
    """Of integers, with commas between. Each is a line, a relation and constants, as in `41 sgt 3000`."""

    true: str
    false: str


class FileCoverage(_Comparisons):
    """Lines of one source file, each as in `3-7,12`. A statement counts by its first line."""

    statements: str
    ran: str
    masks: str
    """The loads and stores that ran with a mask."""
    false_masks: str
    """Those whose mask turned a lane off."""


def write_lines(numbers: Iterable[int]) -> str:
    runs = ([n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def read_lines(text: str) -> set[int]:
    runs = (part.split("-") for part in text.split(",") if part)
    return {number for run in runs for number in range(int(run[0]), int(run[-1]) + 1)}
