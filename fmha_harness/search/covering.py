"""Combines the axes' values so that every pair, or triple, occurs in some row."""

from __future__ import annotations

from collections import Counter
from itertools import combinations, cycle, product
from typing import Any

import covertable

from fmha_harness.search.axes import Axes, Setting

Row = dict[str, int]
"""The index of each axis's value."""

RUN_TIME_AXES = ("lengths", "causal", "locality")
"""A kernel that compiles is taken to get these as arguments, and to build in the rest."""


def cover(axes: Axes, strength: int, seed: int, *, compiles: bool = False) -> list[list[Setting]]:
    if not all(axes.values()):
        return []
    sizes = {
        axis: len(settings) for axis, settings in axes.items() if any(s != settings[0] for s in settings)
    }
    if len(sizes) < 2:
        return []
    rows = _array(sizes, strength, seed)
    built_in = {axis: size for axis, size in sizes.items() if axis not in RUN_TIME_AXES}
    if compiles and strength == 2 and 1 < len(built_in) < len(sizes):
        rows = _on_few_variants(rows, _array(built_in, strength, seed))
    if "lengths" in sizes:
        rows += _off_thin_shapes(rows, axes["lengths"])
    return [[settings[row.get(axis, 0)] for axis, settings in axes.items()] for row in rows]


def _array(sizes: dict[str, int], strength: int, seed: int) -> list[Row]:
    factors = {axis: list(range(size)) for axis, size in sizes.items()}
    return list(covertable.make(factors, strength=min(strength, len(factors)), salt=str(seed)))


def _off_thin_shapes(rows: list[Row], shapes: list[Setting]) -> list[Row]:
    """One query or one key makes most features moot, so a pair that occurs only there gets another row."""

    def pairs(row: Row) -> set[tuple[tuple[str, int], ...]]:
        return set(combinations(sorted(item for item in row.items() if item[0] != "lengths"), 2))

    sides: list[tuple[Any, Any]] = [
        (shape.get("seq_len_q", shape["seq_len"]), shape["seq_len"]) for shape in shapes
    ]
    others = cycle(n for n, both in enumerate(sides) if min(both) > 16 and max(both) <= 256)
    is_thin = [min(both) <= 1 for both in sides]
    thin = [row for row in rows if is_thin[row["lengths"]]]
    met = set().union(*(pairs(row) for row in rows if not is_thin[row["lengths"]]))
    added = []
    for row in thin:
        if not pairs(row) <= met and (shape := next(others, None)) is not None:
            met |= pairs(row)
            added.append(row | {"lengths": shape})
    return added


def _on_few_variants(rows: list[Row], variants: list[Row]) -> list[Row]:
    """Rows that cover the same pairs, with only `variants` for the axes that are built in."""
    calls = [[item for item in row.items() if item[0] in RUN_TIME_AXES] for row in rows]
    values = {item for variant in variants for item in variant.items()}
    missing = set(product({item for call in calls for item in call}, values))
    uses, result = Counter[int](), []

    def add(call: list[tuple[str, int]], choices: range | list[int]) -> None:
        gains = Counter(value for item, value in product(call, values) if (item, value) in missing)
        best = max(choices, key=lambda n: (sum(gains[value] for value in variants[n].items()), -uses[n]))
        missing.difference_update(product(call, variants[best].items()))
        uses[best] += 1
        result.append(dict(call) | variants[best])

    every = range(len(variants))
    for call in calls:
        add(call, every)
    for number in [n for n in every if not uses[n]]:
        add(calls[number % len(calls)], [number])
    while missing:
        item, value = min(missing)
        add(next(call for call in calls if item in call), [n for n in every if value in variants[n].items()])
    return result
