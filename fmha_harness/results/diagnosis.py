"""The `diagnosis` field of a case: what the worker found out about a mismatch."""

from typing import TypedDict


class HeatMap(TypedDict):
    kind: str
    """`error`: 0 to 2 are within the bound, 3 to 8 ever further beyond it, 9 is not finite.
    `mask`: 0 is hidden and 1 is seen, as it should be; 2 is seen wrongly and 3 is missed."""
    title: str
    rows: list[str]
    """One digit for each cell."""


class Diagnosis(TypedDict):
    cause: str | None
    """A short name, where the evidence points to one cause."""
    lines: list[str]
    maps: list[HeatMap]
