"""A measure of coverage: random, imagined faults, each set off by a few conditions on sizes and features.

The search prefers the case that would set off the most of those that no case has covered yet.


A suspect is a few conditions, of the kinds that dispatchers have. A set of suspects is an int with a bit for
each, so that trying a case on all of them takes microseconds.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, reduce
from itertools import islice
from operator import or_
from random import Random
from typing import NamedTuple

from fmha_harness.search.axes import Reach, Sketch
from fmha_harness.search.spreads import BatchKind

_ENOUGH_KEYS = (4, 8, 17, 33, 65)


class _Condition(NamedTuple):
    low: float = 0
    high: float = math.inf
    modulus: int = 1
    residue: int = 0
    negated: bool = False

    def holds(self, value: int) -> bool:
        return (self.low <= value <= self.high and value % self.modulus == self.residue) != self.negated


class _Measure(NamedTuple):
    read: Callable[[Sketch], int]
    weight: int
    least: int
    most: int
    """Thresholds lie between these two."""
    moduli: tuple[int, ...] = ()
    usual: tuple[int, ...] = ()
    """Values that get code of their own."""


def _coarse(product: int) -> int:
    """Its two leading bits, which is all that a threshold sees. Fewer values mean fewer sets to compute."""
    spare = max(product.bit_length() - 2, 0)
    return product >> spare << spare


def _measures(reach: Reach) -> dict[str, _Measure]:
    return {
        "queries": _Measure(
            lambda s: s["queries"], 6, 2, reach.queries // 2, (2, 4, 16, 64, 128), (1, 1, 2, 4)
        ),
        "keys": _Measure(lambda s: s["keys"], 7, 8, reach.keys // 2, (8, 16, 32, 64, 128, 256)),
        "cached keys": _Measure(
            lambda s: _coarse(max(s["keys"] - s["queries"], -1)), 3, 16, 2048, (), (0, 0, -1)
        ),
        "batch": _Measure(lambda s: s["batch"], 4, 2, reach.batch // 2, (2, 4, 8), (1,)),
        "heads": _Measure(lambda s: s["heads"][0], 3, 2, reach.heads // 2, (2, 4, 8, 16)),
        "KV heads": _Measure(lambda s: s["heads"][1], 2, 2, 16, (2, 4), (1, 8)),
        "group": _Measure(lambda s: s["heads"][0] // s["heads"][1], 4, 2, 32, (2, 4, 8), (1, 4, 8, 16)),
        "d": _Measure(lambda s: s["dims"][0], 4, 32, 256, (16, 32, 64), (64, 128, 256)),
        "d - dv": _Measure(lambda s: abs(s["dims"][0] - s["dims"][1]), 1, 1, 1, (), (0,)),
        "spread": _Measure(lambda s: s["spread"], 1, 1, 1, (), tuple(BatchKind)),
        "packed rows": _Measure(lambda s: _coarse(s["queries"] * s["heads"][0] // s["heads"][1]), 1, 8, 512),
        "tiles": _Measure(
            lambda s: _coarse(s["batch"] * s["heads"][0] * -(-s["queries"] // 64)), 2, 16, 1024
        ),
        "tokens": _Measure(lambda s: _coarse(s["batch"] * s["keys"]), 1, 512, 2 * reach.keys),
    }


class Suspects:
    def __init__(
        self,
        settings: Mapping[str, int],
        hiding_far_keys: Sequence[str],
        reach: Reach,
        draw: Random,
        count: int,
    ) -> None:
        """`settings` has the number of each feature's settings. The first is off, or else the plainest."""
        self._draw, self._measures, self._count = draw, _measures(reach), count
        self._allowed = cache(self._allowed_by)
        features = [name for name in settings if settings[name] > 1]
        names, weights = list(self._measures), [measure.weight for measure in self._measures.values()]
        stock = {name: [self._on_size(self._measures[name]) for _ in range(120)] for name in names}
        stock |= {name: [self._on_feature(settings[name]) for _ in range(24)] for name in features}
        sizes = iter(draw.choices(names, weights, k=3 * count))
        extras = iter(draw.choices(features, k=2 * count) if features else ())
        bitmaps = {axis: {one: bytearray(count // 8) for one in stock[axis]} for axis in stock}
        dealt = {axis: [bitmaps[axis][one] for one in stock[axis]] for axis in stock}
        for number in range(count):
            for axis in (*islice(sizes, 2 + number % 2), *islice(extras, 1 + (number % 3 == 0))):
                dealt[axis][int(draw.random() * len(dealt[axis]))][number >> 3] |= 1 << (number & 7)
        self._holders: dict[str, dict[_Condition, int]] = defaultdict(lambda: defaultdict(int))
        for axis, by_condition in bitmaps.items():
            self._holders[axis] |= {one: int.from_bytes(bits, "little") for one, bits in by_condition.items()}
        # Some go wrong on a far key, which shows only if no feature hides it.
        far = draw.getrandbits(count)
        for holders in (holders for name in hiding_far_keys for holders in self._holders[name].values()):
            far &= ~holders
        for name in hiding_far_keys:
            self._holders[name][_Condition(high=0)] |= far
        # Among a handful of keys, most faults do no harm.
        for least in _ENOUGH_KEYS:
            self._holders["keys"][_Condition(low=least)] |= draw.getrandbits(count) & draw.getrandbits(count)
        self._everyone = self._uncovered = (1 << count) - 1

    def exposed(self, sketch: Sketch, features: Iterable[str] = ()) -> int:
        """Those at large whose conditions on the sizes, and on these features, the sketch meets."""
        found = self._uncovered
        for name, measure in self._measures.items():
            found &= self._allowed(name, measure.read(sketch))
        for name in features:
            found &= self._allowed(name, sketch.get(name, 0))
        return found

    def narrowed(self, among: int, feature: str, setting: int) -> int:
        return among & self._allowed(feature, setting)

    def clear(self, found: int) -> None:
        """Marks only three in four as covered, since a case can set off a fault and still not show it."""
        self._uncovered &= ~(
            found & (self._draw.getrandbits(self._count) | self._draw.getrandbits(self._count))
        )

    def _allowed_by(self, axis: str, value: int) -> int:
        unmet = (holders for condition, holders in self._holders[axis].items() if not condition.holds(value))
        return self._everyone ^ reduce(or_, unmet, 0)

    def _on_size(self, measure: _Measure) -> _Condition:
        draw = self._draw
        edge = _coarse(round(measure.least * (measure.most / measure.least) ** draw.random()))
        kinds = [_Condition(low=edge + (edge > 1 and draw.random() < 0.5))] * 4
        octave = 1 << edge.bit_length() - 1
        kinds += [_Condition(high=edge), _Condition(octave + 1, 2 * octave)] * 2
        kinds += [_Condition(edge + 1, 2 * edge), _Condition(edge, edge * 3 // 2)]
        if measure.moduli:
            modulus = draw.choice(measure.moduli)
            residue = draw.choice((0, 0, 1, modulus - 1, modulus // 2))
            kinds += [_Condition(modulus=modulus, residue=residue), _Condition(modulus=modulus, negated=True)]
        if measure.usual:
            value = draw.choice(measure.usual)
            kinds += [_Condition(value, value)] * 2
        return draw.choice(kinds)

    def _on_feature(self, settings: int) -> _Condition:
        first = self._draw.randrange(1, settings)
        some = _Condition(first, first + settings // 4)
        return self._draw.choice((*[_Condition(low=1)] * 5, some, some, _Condition(high=0)))
