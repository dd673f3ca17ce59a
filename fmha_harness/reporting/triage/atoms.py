"""Simple predicates, such as `head_dim > 128`, from which the condition of a failure is built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.tools.triage.traits import (
    OPTIONAL_FEATURES,
    Traits,
    features_in_effect,
    features_on,
    traits,
)

_MODULI = (2, 4, 8, 16, 32, 64, 128, 256, 3)
_MOST_VALUES = 64
"""Of one field. With more, the thresholds are an even sample and the ends of the failing range."""
_NOT_CAUSES = ("seed", "runs", "warm_up_runs", "epsilon", "q_lens", "kv_lens")
_LAST_RESORTS = ("min_seq_len", "seq_len_q", "head_dim_v", "num_kv_heads", "causal", "window", "layout")
"""Fields that a trait or another field mostly says better."""


class Atom(NamedTuple):
    words: str
    code: str
    """A Python expression of `case`, `implied` (its traits) and `hardware`."""
    cost: float
    """A penalty in the ranking, of about 1. It is lower for what more often explains real failures."""
    members: int
    """Bit n is set if case n meets the test."""
    holds: Callable[[FmhaArgs, int], object]
    """For any case, on a GPU of any compute capability."""


_Test = tuple[str, str, float, Callable[[Any], object]]


def as_bits(flags: Sequence[bool] | np.ndarray[Any, Any]) -> int:
    return int.from_bytes(np.packbits(np.asarray(flags, bool), bitorder="little").tobytes(), "little")


def members_of(bits: int) -> list[int]:
    data = np.frombuffer(bits.to_bytes((bits.bit_length() + 7) // 8, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little")).tolist()


def atoms_for(cases: Sequence[FmhaArgs], caps: Sequence[int], failed: Sequence[bool]) -> list[Atom]:
    """Of tests that split these cases alike, only the cheapest."""
    columns = [
        *zip(
            Traits._fields,
            ["implied"] * len(Traits._fields),
            zip(*map(traits, cases), strict=True),
            strict=True,
        ),
        *zip(FmhaArgs._fields, ["case"] * len(FmhaArgs._fields), zip(*cases, strict=True), strict=True),
        ("compute_cap", "hardware", tuple(caps)),
    ]
    best: dict[int, Atom] = {}
    for name, owner, column in columns:
        if name in _NOT_CAUSES or column.count(column[0]) == len(column):
            continue
        index = {value: at for at, value in enumerate(dict.fromkeys(column))}
        codes = np.fromiter(map(index.__getitem__, column), np.int32, len(column))
        values = list(index)
        failing = [values[at] for at in np.unique(codes[np.asarray(failed)])]
        surcharge = {"implied": 0.01, "case": 0.05 * (name in _LAST_RESORTS), "hardware": 0}[owner]
        for words, code, cost, holds in _tests(name, f"{owner}.{name}", values, failing):
            members = as_bits(np.array([bool(holds(value)) for value in values])[codes])
            if members not in best or cost + surcharge < best[members].cost:
                best[members] = Atom(
                    words, code, cost + surcharge, members, partial(_meets, owner, name, holds)
                )
    for atom in _of_features(cases):
        if atom.members not in best or atom.cost < best[atom.members].cost:
            best[atom.members] = atom
    return [atom for members, atom in best.items() if 0 < members.bit_count() < len(cases)]


def _meets(owner: str, name: str, holds: Callable[[Any], object], case: FmhaArgs, cap: int) -> object:
    return holds(cap if owner == "hardware" else getattr(traits(case) if owner == "implied" else case, name))


def _of_features(cases: Sequence[FmhaArgs]) -> Iterator[Atom]:
    for names_of, yes, no, cost in (
        (features_on, "has {}", "no {}", 1.02),
        (features_in_effect, "{} in effect", "no {} in effect", 1.04),
    ):
        column = list(map(names_of, cases))
        for name in filter(frozenset().union(*set(column)).__contains__, OPTIONAL_FEATURES):
            flags = np.array([name in names for names in column])
            for words, operator, wanted in ((yes, "in", True), (no, "not in", False)):
                code = f"{name!r} {operator} {names_of.__name__}(case)"
                holds = partial(_has, names_of, name, wanted)
                yield Atom(
                    words.format(name), code, cost + 0.15 * (not wanted), as_bits(flags == wanted), holds
                )


def _has(
    names_of: Callable[[FmhaArgs], frozenset[str]], name: str, wanted: bool, case: FmhaArgs, _: int
) -> bool:
    return (name in names_of(case)) == wanted


def _tests(name: str, code: str, values: list[Any], failing: list[Any]) -> Iterator[_Test]:
    given = [value for value in values if value is not None]
    if all(type(value) is bool for value in given):
        yield name, code, 1.0, bool
        yield f"not {name}", f"not {code}", 1.15, lambda value: not value
        return
    optional = FmhaArgs.table.defaults.get(name) is None and name not in (*_ALWAYS_SET, "compute_cap")
    if None in values:
        yield f"{name} set", f"{code} is not None", 1.0, lambda value: value is not None
        yield f"no {name}", f"{code} is None", 1.15, lambda value: value is None
    numeric = all(type(value) in (int, float) for value in given)
    if numeric and name != "compute_cap":
        guard = f"{code} is not None and " if optional else ""
        for words, test, cost, holds in _number_tests(name, code, given, failing):
            yield words, guard + test, cost, _where_given(holds)
    for value in failing[:_MOST_VALUES]:
        if value is not None:
            cost = 1.4 if numeric and name != "compute_cap" else 1.0
            yield f"{name} = {value}", f"{code} == {value!r}", cost, _equal(value, True)
    for value in given if len(given) <= 8 else ():
        yield f"{name} other than {value}", f"{code} != {value!r}", 1.6, _equal(value, False)


_ALWAYS_SET = ("queries", "value_dim", "group_size")


def _number_tests(name: str, code: str, given: list[Any], failing: list[Any]) -> Iterator[_Test]:
    ordered = sorted(given)
    marks = set(ordered[:: len(ordered) // _MOST_VALUES + 1])
    if ends := sorted(value for value in failing if value is not None):
        marks.update([v for v in ordered if v < ends[0]][-1:], [v for v in ordered if v > ends[-1]][:1])
    for mark in sorted(marks):
        yield f"{name} > {mark}", f"{code} > {mark!r}", 1.1, _above(mark)
        yield f"{name} < {mark}", f"{code} < {mark!r}", 1.3, _below(mark)
    if all(type(value) is int for value in given):
        for m in _MODULI:
            cost = 1.2 if m >= 8 else 1.35
            yield f"{name} not a multiple of {m}", f"{code} % {m} != 0", cost, _divides(m, False)
            yield f"{name} a multiple of {m}", f"{code} % {m} == 0", cost + 0.25, _divides(m, True)
        yield f"{name} not a power of two", f"{code}.bit_count() != 1", 1.38, lambda n: n.bit_count() != 1


def _where_given(holds: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: value is not None and holds(value)


def _equal(mark: object, wanted: bool) -> Callable[[Any], object]:
    return lambda value: (value == mark) == wanted


def _above(mark: float) -> Callable[[Any], object]:
    return lambda value: value > mark


def _below(mark: float) -> Callable[[Any], object]:
    return lambda value: value < mark


def _divides(modulus: int, wanted: bool) -> Callable[[Any], object]:
    return lambda value: (value % modulus == 0) == wanted
