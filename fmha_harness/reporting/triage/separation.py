"""Finds simple conditions that hold for failures and for no pass. Sets of cases are the bits of integers."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from functools import reduce
from operator import and_, or_
from typing import NamedTuple

from fmha_harness.reporting.triage.atoms import Atom

MOST_ATOMS = 4
MOST_CONDITIONS = 12
_BEAM = 12
_PRICE = 0.85
"""One more test in a condition must win back this factor in failures explained."""


class Condition(NamedTuple):
    atoms: tuple[Atom, ...]
    members: int

    @property
    def cost(self) -> float:
        return sum(atom.cost for atom in self.atoms)


def separate(atoms: Sequence[Atom], failures: int, passes: int) -> list[Condition]:
    """Conditions, each without a pass, that together cover as many of the failures as they can."""
    found: list[Condition] = []
    left = failures
    while left and len(found) < MOST_CONDITIONS and (best := _best(atoms, left, failures, passes)):
        found.append(best)
        left &= ~best.members
    for condition in sorted(found, key=lambda condition: -condition.cost):
        others = reduce(or_, (other.members for other in found if other is not condition), 0)
        if not condition.members & failures & ~others:
            found.remove(condition)
    return found


def _best(atoms: Sequence[Atom], left: int, failures: int, passes: int) -> Condition | None:
    """A beam search, by the information that each further test gains."""
    atoms = [atom for atom in atoms if atom.members & left]
    prior = left.bit_count() / (left.bit_count() + passes.bit_count())
    beam = [Condition((), -1)]
    best, best_worth = None, (0.0, 0)
    for _ in range(MOST_ATOMS):
        open_ends: dict[tuple[int, int, int], tuple[float, Condition]] = {}
        for start in beam:
            wanted, unwanted, cost = start.members & left, start.members & passes, start.cost
            for atom in atoms:
                hits = (wanted & atom.members).bit_count()
                worth = hits * _PRICE ** (cost + atom.cost)
                if not hits or worth < best_worth[0] or (still := unwanted & atom.members) == unwanted != 0:
                    continue
                grown = Condition((*start.atoms, atom), start.members & atom.members)
                if still:
                    misses = still.bit_count()
                    gain = worth * math.log(hits / (hits + misses) / prior)
                    key = (hits, misses, hash(still))
                    if key not in open_ends or gain > open_ends[key][0]:
                        open_ends[key] = (gain, grown)
                    continue
                grown = _pruned(grown, passes)
                covered = (grown.members & failures).bit_count()
                worth = (grown.members & left).bit_count() * _PRICE**grown.cost
                # With fewer failures than tests, some condition can always be found, and it says nothing.
                if (worth, covered) > best_worth and (covered > len(grown.atoms) or len(grown.atoms) == 1):
                    best, best_worth = grown, (worth, covered)
        # A test that keeps every failure is a safe step, however little it gains by itself.
        safest = heapq.nlargest(_BEAM // 3, open_ends, key=lambda key: (key[0], -key[1]))
        richest = heapq.nlargest(_BEAM, open_ends, key=lambda key: open_ends[key][0])
        beam = [open_ends[key][1] for key in dict.fromkeys(richest + safest)]
    return best


def _pruned(condition: Condition, passes: int) -> Condition:
    condition = condition._replace(atoms=tuple(sorted(condition.atoms, key=lambda atom: -atom.cost)))
    for atom in condition.atoms:
        rest = tuple(other for other in condition.atoms if other is not atom)
        members = reduce(and_, (other.members for other in rest), -1)
        if rest and not members & passes:
            condition = Condition(rest, members)
    return condition
