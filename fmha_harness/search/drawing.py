"""Draws the next case: the best of several at one cost, with features on top, fitted to the kernel.

Each case has an allowance of work. Most are small, and a few are many times that. The sizes take turns, in a
random order, at any value that is still affordable, so two or three are large at once and the rest small.
Few masks are stacked, since one hides the keys on which another would go wrong.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from random import Random
from typing import Any, NamedTuple, TypeVar

from fmha_harness.attention.feature import Feature
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError
from fmha_harness.search.axes import MODEL_HEADS, SIZES, Sketch
from fmha_harness.search.cost import CALL, cost, dropout_cost, page_cost
from fmha_harness.search.imagined_faults import Suspects
from fmha_harness.search.regimes import Regime, regimes_of
from fmha_harness.search.relations import coinciding, related
from fmha_harness.search.space import Space
from fmha_harness.search.spreads import BatchKind, carries, lacks

Card = TypeVar("Card")
_RIVALS = 10
_ATTEMPTS = 3
"""To make a feature meet a regime at a size where it has an effect. At some, it has none."""
_DROPOUT_COST = 45.0
_GREEDY_TURNS = (1, 1, 2, 2, 3, None)
"""The size that has this turn takes all that is left."""
_FEW_KEYS_SHARE = 0.12
_DEALT_DIMS, _MODELS_SHARE = 0.45, 0.3
"""The share of small cases whose head size comes first, and of large ones that have a model's heads."""
_CAUSAL_SHARE = 0.65
"""At most, since it hides all that another mask does to the right of the diagonal."""
_CHEAP_DIMS = 6
_SEEDS = 10_000
_SPREADS = (*[BatchKind.EVEN] * 15, *[BatchKind.RAGGED] * 7, BatchKind.EMPTY)
_DENSITIES = (0.3, 0.7, 0.9, 1.0, 1.0, 1.0)


class Aim(NamedTuple):
    suspects: int = 32_000
    """A longer stage needs more, or it runs out of those that it can afford to meet."""
    masks: tuple[int, ...] = (0, 0, 0, 1, 1, 1, 2, 2, 2)
    """How many a case may have beside `causal`. With 0, nothing dims the far keys."""


class Drawn(NamedTuple):
    sketch: Sketch
    exposed: int
    """The number of suspects."""


class Drawer:
    def __init__(
        self, space: Space, draw: Random, *, seed: int | None, variants: int | None, aim: Aim
    ) -> None:
        """`seed` is for every case; with None each has its own. `variants` limits what is compiled."""
        self._masks = aim.masks
        self.space, self._draw, self._seed, self._most_variants = space, draw, seed, variants
        counts = {name: len(settings) for name, settings in space.settings.items()}
        dimming = [
            name for name in counts if _dims_keys(space.features[name]) and not space.settings[name][0]
        ]
        self._suspects = Suspects(counts, dimming, space.reach, draw, aim.suspects)
        self._ladders = {
            regime: {axis: space.ladder(regime, axis) or [anchor[axis]] for axis in SIZES}
            for regime, anchor in space.anchors.items()
        }
        self._on = {
            name: [value for value in space.values[name] if settings[value]]
            for name, settings in space.settings.items()
        }
        optional = [name for name, values in self._on.items() if values and not space.settings[name][0]]
        self._owed = {regime: Counter(dict.fromkeys(optional, _ATTEMPTS)) for regime in space.anchors}
        self.optional = optional
        """The features that can be on, and off."""
        paged = [name for name in self._on if name not in optional or 0 not in space.values[name]]
        pages = (self._page(name, value) for name in paged for value in self._on[name])
        self._least_page = min(filter(None, pages), default=0)
        self._variants: list[Sketch] = []
        self._rival_regimes = self.regimes()
        self._dims = _dealt(list(dict.fromkeys(space.values["dims"])), draw)
        self._models = _dealt(list(self._model_heads()), draw)

    @property
    def is_bound(self) -> bool:
        """Whether further cases must keep to the variants that the kernel has already compiled."""
        return self._most_variants is not None and len(self._variants) >= self._most_variants

    def regimes(self) -> Iterator[Regime]:
        """For ever, each by its share."""
        return _dealt([regime for regime in self._ladders for _ in range(regime.share)], self._draw)

    def _model_heads(self) -> Iterator[Sketch]:
        """Those that the kernel takes, whole and as a shard with one KV head, which may be longer."""
        for shape in MODEL_HEADS if self.space.plain else ():
            heads, kv_heads = shape["heads"]
            for some in (shape, *[shape | {"heads": (heads // kv_heads, 1)}] * 2):
                is_offered = all(some[axis] in self.space.values[axis] for axis in some)
                if is_offered and any(not self.space.refusal(a | some) for a in self.space.anchors.values()):
                    yield some

    def uncovered_regimes(self) -> list[Regime]:
        """The regimes that some feature has not met yet."""
        return [regime for regime, owed in self._owed.items() if +owed]

    def draw(self, regime: Regime, allowance: float, *, all_rows: bool = False) -> Drawn:
        """A case of the regime, with a feature that has yet to meet it, if there is one."""
        owed = list(+self._owed[regime])
        forced = self._draw.choice(owed) if owed else None
        if forced:
            self._owed[regime][forced] -= 1
            allowance = min(allowance, 1) if self._is_dropout(forced) else allowance
        pinned = {"dims": next(self._dims)} if self._draw.random() < _DEALT_DIMS else {}
        return self._settle(
            self.best([regime] * _RIVALS, allowance, all_rows=all_rows, forced=forced, pinned=pinned)
        )

    def draw_large(self, allowance: float, *, all_rows: bool = False) -> Drawn:
        """There are few of these, so the regimes compete for each, and it is offered every feature."""
        regimes = list(islice(self._rival_regimes, 2 * _RIVALS))
        pinned = next(self._models, {}) if self._draw.random() < _MODELS_SHARE else {}
        return self._settle(self.best(regimes, allowance, all_rows=all_rows, density=1, pinned=pinned))

    def best(
        self,
        regimes: list[Regime],
        allowance: float,
        *,
        all_rows: bool = False,
        forced: str | None = None,
        density: float | None = None,
        pinned: Sketch | None = None,
    ) -> Sketch:
        """Of one sketch from each of `regimes`. `pinned` has sizes that are settled."""
        space, suspects, draw = self.space, self._suspects, self._draw
        if self.is_bound:
            variants = [variant for variant in self._variants if forced and variant[forced]] or self._variants
            rivals = [(self._sized(one, allowance, all_rows, draw.choice(variants)), one) for one in regimes]
            rivals.sort(key=lambda rival: -suspects.exposed(rival[0], space.settings).bit_count())
            taken = (rival for rival in rivals if not space.refusal(rival[0]))
            return coinciding(space, *next(taken, (space.anchors[regimes[0]], regimes[0])), draw)
        sized = [(self._sized(regime, allowance, all_rows, pinned or {}), regime) for regime in regimes]
        if pinned:  # a regime's least sizes are granted on top of the allowance, and may then be dear
            sized = [rival for rival in sized if cost(rival[0], all_rows=all_rows) < 1.25 * allowance + CALL]
            sized = sized or [(self._sized(regime, allowance, all_rows, {}), regime) for regime in regimes]
        sketch, regime = max(sized, key=lambda rival: suspects.exposed(rival[0]).bit_count())
        sketch = self._enable_features(sketch, forced, density or draw.choice(_DENSITIES))
        sketch = space.repair(sketch, space.anchors[regime], forced)
        sketch = related(space, sketch, draw, coincidences=self._seed is None)
        self._variants.append({axis: sketch[axis] for axis in ("heads", "dims", "related", *space.settings)})
        return coinciding(space, sketch, regime, draw)

    def _settle(self, sketch: Sketch) -> Drawn:
        case = self.space.case(sketch)
        idle = {n: 0 for n in self.optional if not (sketch[n] and self.space.features[n].has_effect(case))}
        for regime in filter(self._owed.__contains__, regimes_of(case) if self.uncovered_regimes() else ()):
            for name in self._owed[regime].keys() - idle:
                del self._owed[regime][name]
        # A feature that has no effect at this size exposes no fault of its own.
        exposed = self._suspects.exposed(sketch | idle, self.space.settings)
        self._suspects.clear(exposed)
        return Drawn(sketch, exposed.bit_count())

    def discount(self, sketch: Sketch) -> None:
        """Clears the suspects that a sketch of an earlier stage has exposed."""
        self._suspects.clear(self._suspects.exposed(sketch, self.space.settings))

    def crossings(self, sketch: Sketch) -> Iterator[Sketch]:
        """Changes to a sketch's features that turn each of them on at least once, several at a time."""
        assert self.space.plain
        bare, missing = sketch | {name: self.space.plain[name] for name in self._on}, list(self.optional)
        while missing:
            name = missing.pop()
            if self._is_dropout(name) and dropout_cost(sketch) > 2 * _DROPOUT_COST:
                continue
            if self.is_bound:
                variants = [variant for variant in self._variants if variant[name]]
                change = min(variants, key=lambda variant: cost(sketch | variant), default={})
            else:
                dressed = self._enable_features(bare, name, max(_DENSITIES))
                change = {axis: dressed[axis] for axis in self._on}
            missing = [other for other in missing if not change.get(other)]
            yield change

    def seed(self) -> int:
        return self._draw.randrange(1, _SEEDS) if self._seed is None else self._seed

    def _sized(self, regime: Regime, allowance: float, all_rows: bool, pinned: Sketch) -> Sketch:
        """Each size in turn takes any value still affordable, so a few are large and the rest small."""
        draw, ladders = self._draw, self._ladders[regime]
        spread = draw.choice(_SPREADS) if regime.spread is None else regime.spread
        if regime.tiles and draw.random() < 0.5:  # a scheduler has least to do with an even batch
            spread = BatchKind.RAGGED
        if lacks(spread, self.space.claims):
            spread = BatchKind.EVEN
        sketch = self.space.anchors[regime] | {axis: ladders[axis][0] for axis in SIZES} | pinned
        sketch |= {"spread": spread, "seed": self.seed(), "page": self._least_page}
        # With a handful of keys the other sizes cost nothing, and would leave no room for more.
        few = 8 if draw.random() < _FEW_KEYS_SHARE else 16 if regime.cached is False else 32
        self._put(sketch, regime, "keys", _above(ladders["keys"], few))
        free = [
            axis for axis in SIZES if axis not in pinned and (axis != "queries" or regime.cached is not False)
        ]
        if regime.tiles and spread and "queries" in free:
            sketch |= {"queries": _above(ladders["queries"], 128), "batch": _above(ladders["batch"], 2)}
        for axis in draw.choices(("batch", "heads", "queries"), (3, 3, 2), k=40) if regime.tiles else ():
            if axis in free and not regime.has_sizes(sketch):
                sketch[axis] = _doubled(ladders[axis], sketch[axis])
        allowance += cost(sketch, all_rows=all_rows)
        draw.shuffle(free)
        greedy = draw.choice(_GREEDY_TURNS)
        if "dims" in free and allowance < 2 * CALL:  # or the least would get all that is left over
            sketch["dims"] = draw.choice(ladders["dims"][:_CHEAP_DIMS])
        elif "heads" in pinned and not self.is_bound:
            greedy = draw.randrange(2)
        for turn, axis in enumerate(free):
            ladder = ladders[axis]

            def price(value: Any, axis: str = axis, sketch: Sketch = sketch) -> float:
                return cost(self._put(dict(sketch), regime, axis, value), all_rows=all_rows)

            low = bisect_right(ladder, sketch["queries"]) if axis == "keys" and regime.cached else 0
            high = len(ladder)
            if turn == greedy:
                high = bisect_right(ladder, allowance, low, key=price)
                low = max(low, high - 1 - len(ladder) // 24)
            while low < high:
                high = low + int(draw.random() * (high - low))
                if price(ladder[high]) <= allowance:
                    trial = self._put(dict(sketch), regime, axis, ladder[high])
                    sketch = trial if not regime.tiles or regime.has_sizes(trial) else sketch
                    break
        return sketch

    def _put(self, sketch: Sketch, regime: Regime, axis: str, value: Any) -> Sketch:
        sketch[axis] = value
        if regime.cached is False:
            sketch["queries"] = sketch["keys"]
        elif regime.cached and sketch["keys"] <= sketch["queries"]:
            sketch["keys"] = _above(self._ladders[regime]["keys"], sketch["queries"])
        return sketch

    def _enable_features(self, sketch: Sketch, forced: str | None, density: float) -> Sketch:
        """Turns on several features, each at the setting that exposes the most."""
        draw, space, suspects = self._draw, self.space, self._suspects
        masks = draw.choice(self._masks)
        is_clear = not masks
        exposed, case = suspects.exposed(sketch), space.sized(sketch)
        # Few masks fit into a case, so those go first that the most suspects of this size are waiting for.
        waiting = {name: (exposed & ~suspects.narrowed(exposed, name, 0)).bit_count() for name in self._on}
        names = sorted(waiting, key=lambda name: (name != forced, -waiting[name] * draw.uniform(0.7, 1)))
        for name in names:
            feature, on = space.features[name], self._on[name]
            if feature.key == "block_table":
                most = max(CALL + cost(sketch) / 2, page_cost(sketch, min(self._page(name, v) for v in on)))
                on = [value for value in on if page_cost(sketch, self._page(name, value)) <= most]
            is_mask = feature.hides and feature.key != "causal"
            needed = name == forced or carries(feature, sketch["spread"], space.claims)
            needed = needed or 0 not in space.values[name] or name not in self.optional
            too_dear = self._is_dropout(name) and dropout_cost(sketch) > _DROPOUT_COST * draw.random()
            unwanted = too_dear or (is_mask and masks <= 0) or (is_clear and _dims_keys(feature))
            unwanted = unwanted or (feature.key == "causal" and draw.random() > _CAUSAL_SHARE)
            value = 0
            if needed or not (unwanted or draw.random() > density):
                values = draw.sample(on, min(len(on), 6 if name == forced else 3)) + (
                    [0] if not needed else []
                )
                gains = {
                    v: suspects.narrowed(exposed, name, v).bit_count() * draw.uniform(0.8, 1) for v in values
                }
                value, case = self._with_effect(
                    case, name, sorted(values, key=gains.__getitem__, reverse=True)
                )
            sketch = sketch | {name: value}
            exposed = suspects.narrowed(exposed, name, value)
            masks -= is_mask and value > 0
        return sketch

    def _page(self, name: str, value: int) -> int:
        return int(self.space.settings[name][value].get("tokens_per_block", 0))

    def _is_dropout(self, name: str) -> bool:
        return self.space.features[name].key == "dropout_p"

    def _with_effect(self, case: FmhaArgs, name: str, values: list[int]) -> tuple[int, FmhaArgs]:
        """The first that has one, or else the first of all: a causal mask that should do nothing may not."""
        tried = []
        for value in takewhile(self.space.settings[name].__getitem__, values):  # as far as off
            with suppress(CaseError):
                tried.append((value, case._replace(**self.space.settings[name][value])))
                if self.space.features[name].has_effect(tried[-1][1]):
                    return tried[-1]
        return tried[0] if tried else (0, case)


def _dims_keys(feature: Feature) -> bool:
    """Whether it can leave a key without weight: by a mask, or by a term that it adds to the score."""
    adds = feature.overrides("score") and not feature.overrides("curvature")
    return (feature.hides and feature.key != "causal") or adds


def _dealt(deck: list[Card], draw: Random) -> Iterator[Card]:
    """For ever, each as often as the others."""
    while deck:
        draw.shuffle(deck)
        yield from deck


def _doubled(ladder: list[Any], value: Any) -> Any:
    """Of heads, it is the query heads that count."""
    twice = 2 * value if isinstance(value, int) else (2 * value[0], 0)
    return next((larger for larger in ladder if larger >= twice), ladder[-1])


def _above(ladder: list[int], value: int) -> int:
    return ladder[min(bisect_right(ladder, value), len(ladder) - 1)]
