"""The `diagnosis` field of a case: what the worker found out about a mismatch."""

from typing import Any, TypedDict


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


def is_diagnosis(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("cause", 0), str | None)
        and _is_text_list(value.get("lines"))
        and isinstance(value.get("maps"), list)
        and all(map(_is_map, value["maps"]))
    )


def _is_map(value: Any) -> bool:
    labelled = isinstance(value, dict) and _is_text_list([value.get("kind"), value.get("title")])
    return labelled and _is_text_list(value.get("rows"))


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
