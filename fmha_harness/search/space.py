"""The cases that one kernel takes, learnt by asking about them. A refusal gives a reason and nothing more.

1. It wanders from a plain case until one is taken. A new reason counts as progress.
2. It finds a small case for each regime, and tries every value of every size and feature on those.
3. Cases are drawn only from the values that passed. One that is still refused is repaired: from the regime's
   own case, it takes each step towards the drawn one that the kernel takes too.

One refused case for each reason stays in the tier, so that the report shows it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from random import Random
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features import FEATURES
from fmha_harness.attention.precision.recipes import with_recipe
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.limits import refusal
from fmha_harness.errors import CaseError
from fmha_harness.search.axes import (
    MODEL_HEADS,
    SIZES,
    Reach,
    Setting,
    Sketch,
    dims,
    heads,
    ladders,
    lengths,
    ragged,
)
from fmha_harness.search.cost import cost
from fmha_harness.search.regimes import ANY_SIZES, REGIMES, Regime, regimes_of
from fmha_harness.search.spreads import BatchKind, carries, lacks, members

Refusal = Callable[[FmhaArgs], str | None]
"""Why the kernel, or a rule, does not take a case."""

_PLAIN = {"queries": 96, "keys": 96, "batch": 2, "heads": (2, 2), "dims": (64, 64)}
_TRIES_FOR_ANY, _TRIES_FOR_A_REGIME = 5000, 120
_STEPS = ("batch", "heads", "dims", "spread", "seed")
_MOST_REASONS = 12
_MOST_COST = 2000
"""Beyond this, a refusal is more likely of the size of our question than of anything in the kernel."""


class Space:
    def __init__(
        self,
        claims: Claims,
        ask: Refusal,
        fixed: Setting,
        reach: Reach,
        draw: Random,
        varied: Sequence[Feature],
    ) -> None:
        """`fixed` holds for every case, and `varied` are the features to move."""
        self.claims, self.reach, self._ask, self._fixed, self._draw = claims, reach, ask, fixed, draw
        self.features: dict[str, Feature] = {}
        self.settings: dict[str, list[Setting]] = {}
        """Of each feature. The first turns it off, unless the kernel always has it."""
        for feature in varied:
            if (choices := feature.choices(claims, True)) and not fixed.keys() & feature.off.keys():
                self.features[feature.name] = feature
                self.settings[feature.name] = (
                    [{}] if not (feature.is_always_on(claims) or feature.is_on(FmhaArgs())) else []
                ) + choices
        self.values: dict[str, list[Any]] = ladders(claims, reach, draw)
        """For each axis, those that the kernel takes in some case."""
        self.values |= {name: list(range(len(settings))) for name, settings in self.settings.items()}
        if "num_head" in fixed:
            self.values["heads"] = [(fixed["num_head"], fixed.get("num_kv_heads") or fixed["num_head"])]
            self.values["dims"] = [(fixed["head_dim"], fixed.get("head_dim_v") or fixed["head_dim"])]
        self.anchors: dict[Regime, Sketch] = {}
        """A small case that the kernel takes, for each regime that has one."""
        self.reasons: dict[str, str] = {}
        """Why it takes none, by the name of a regime or a feature."""
        self.refused: dict[str, FmhaArgs] = {}
        """A case for each reason, so that the report shows what was left out."""
        self._partners: dict[tuple[str, Any], Sketch] = {}
        """The features without which the kernel refuses a value, as some do a window without `causal`."""
        self.plain = self._find_plain()
        if self.plain:
            self._survey(self.plain)

    def case(self, sketch: Sketch, **more: Any) -> FmhaArgs:
        """Raises CaseError if two of its settings exclude each other."""
        fields = self._sizes(sketch)
        for name, settings in self.settings.items():
            fields |= settings[sketch[name]]
        for name, (value, setting) in sketch["related"].items():
            fields |= setting if sketch[name] == value else {}
        if sketch["spread"] is BatchKind.SHARED and fields.get("layout") == "paged_kv":
            fields["shared_prefix"] = max(sketch["keys"] // 2, 1)
        return with_recipe(FmhaArgs(**fields | more | self._fixed))

    def sized(self, sketch: Sketch) -> FmhaArgs:
        """Its case without the features."""
        return FmhaArgs(**self._sizes(sketch) | self._fixed)

    def refusal(self, sketch: Sketch, **more: Any) -> str | None:
        try:
            case = self.case(sketch, **more)
        except CaseError as error:
            return str(error)
        # Once some case is taken, what the claims exclude is a clash of our own settings, and no news.
        if self.anchors and (reason := refusal(case, self.claims)):
            return reason
        if (reason := self._ask(case)) and len(self.refused) < _MOST_REASONS and cost(sketch) < _MOST_COST:
            self.refused.setdefault(_kind(reason), case)
        return reason

    def refusal_of(self, regime: Regime, feature: str) -> str | None:
        """Why the regime's own case is refused with that feature on."""
        if regime not in self.anchors or feature not in self.settings:
            return None
        return self.refusal(self.anchors[regime] | {feature: self.values[feature][-1]})

    def repair(self, wanted: Sketch, anchor: Sketch, first: str | None = None) -> Sketch:
        """As near to `wanted` as the kernel goes: from a case that it takes, each step that it takes too."""
        if not self.refusal(wanted):
            return wanted
        steps = [(axis,) for axis in _STEPS + tuple(self.settings)] + [("queries", "keys")]
        self._draw.shuffle(steps)
        steps.sort(key=lambda step: (step != (first,), step[0] in self.settings))
        most = 2 * max(cost(wanted), cost(anchor))
        sketch, refused = anchor, list[tuple[str, ...]]()

        def moved(change: Sketch) -> bool:
            nonlocal sketch
            if (trial := sketch | change) != sketch and self.refusal(trial):
                return False
            sketch = trial
            return True

        def take(some: list[tuple[str, ...]]) -> None:
            for half in filter(None, (some[: len(some) // 2], some[len(some) // 2 :])):
                if not moved({axis: wanted[axis] for step in half for axis in step}):
                    take(half) if len(half) > 1 else refused.extend(half)

        take([step for step in steps if any(wanted[axis] != anchor[axis] for axis in step)])
        for step in refused:
            partners = self._partners.get((step[0], wanted[step[0]]), {})
            changes = (
                change | partners for change in (*_near(wanted, step), *self._to_fit(wanted, anchor, step))
            )
            any(moved(change) for change in changes if cost(sketch | change) <= most)
        return sketch if cost(sketch) <= most else anchor

    @property
    def causal(self) -> Sketch:
        """The change that turns the causal mask on, if the kernel has one."""
        return {name: self.values[name][-1] for name in self.settings if self.features[name].key == "causal"}

    def smallest(self) -> Sketch:
        """The plain case, with one sequence and the cheapest heads as far as the kernel takes them."""
        assert self.plain
        cheapest = {"batch": 1, "heads": self.values["heads"][0], "dims": self.values["dims"][0]}
        return self.repair(self.plain | cheapest, self.plain)

    def ladder(self, regime: Regime, axis: str) -> list[Any]:
        """The values of a size that the kernel takes and the regime has."""
        values = self.values[axis]
        if axis in ("queries", "keys") and regime.cached is False:
            both = set(self.values["queries"]) & set(self.values["keys"])
            return sorted(value for value in both if value in regime.queries and value in regime.keys)
        return (
            [value for value in values if value in getattr(regime, axis)] if axis in vars(regime) else values
        )

    def _to_fit(self, wanted: Sketch, anchor: Sketch, step: tuple[str, ...]) -> Iterator[Sketch]:
        """A format of the cache, with a head size and a page size that its blocks divide."""
        [name, *_] = step
        if name in self.settings and "kv_precision" in self.settings[name][wanted[name]]:
            pages = {
                other: anchor[other] for other in self.settings if self.features[other].overrides("cache")
            }
            for block in (16, 32, 64):
                if whole := [
                    pair for pair in self.values["dims"] if not (pair[0] % block or pair[1] % block)
                ]:
                    change = {name: wanted[name], "dims": _nearest(whole, wanted["dims"])}
                    yield from (change, change | pages)

    def _sizes(self, sketch: Sketch) -> Setting:
        fields = lengths(sketch["queries"], sketch["keys"], sketch["batch"])
        if sketch["spread"] and len(set(batch := members(sketch, self.values, self.claims))) > 1:
            fields = ragged(*batch)
            if all(sketch["queries"] == queries <= keys for queries, keys in batch):
                del fields["q_lens"]
        return fields | heads(*sketch["heads"]) | dims(*sketch["dims"]) | {"seed": sketch["seed"] or None}

    def _find_plain(self) -> Sketch | None:
        plain = {axis: _nearest(self.values[axis], _PLAIN[axis]) for axis in SIZES}
        plain |= dict.fromkeys(self.settings, 0) | {
            "spread": BatchKind.EVEN,
            "seed": 0,
            "related": {},
        }
        stops: dict[str, Sketch] = {}
        for trial in islice(self._wander(plain, stops), _TRIES_FOR_ANY):
            if not (reason := self.refusal(trial)):
                return self.repair(plain, trial)
            self.reasons = self.reasons or dict.fromkeys([*(r.name for r in REGIMES), *self.settings], reason)
            stops.setdefault(_kind(reason), trial)
        return None

    def _wander(self, plain: Sketch, stops: dict[str, Sketch]) -> Iterator[Sketch]:
        """A new reason may mean that one limit is met, so it also goes on from the cases that gave one."""
        draw, usual = self._draw, self._usual(ANY_SIZES)
        # A kernel that was written for one model may take nothing else.
        shapes = [shape for shape in MODEL_HEADS if all(shape[axis] in self.values[axis] for axis in shape)]
        always = [name for name, settings in self.settings.items() if settings[0]]
        yield from (plain, plain | {"queries": 1})
        yield from (plain | {name: value} for name in self.settings for value in self.values[name][1:4])
        while True:
            starts = list(stops.values())
            trial = draw.choice((plain, starts[-1], draw.choice(starts)))
            axes = draw.sample(SIZES, draw.choice((1, 1, 2, 3, 5)))
            axes += [name for name in self.settings if draw.random() < (0.5 if name in always else 0.15)]
            trial = trial | self._redrawn(usual, axes)
            trial |= draw.choice([{}, {"queries": 1}, {"queries": trial["keys"]}])
            yield trial | (draw.choice(shapes) if shapes and draw.random() < 0.2 else {})

    def _survey(self, plain: Sketch) -> None:
        self.anchors[ANY_SIZES], self.reasons = plain, {}
        # A ragged batch is made of lengths that the kernel takes, so those are learnt first.
        for regime in REGIMES[:-1]:
            if regime.spread is None:
                self._find_anchor(regime, plain)
        anchors = list(self.anchors.values())
        beside = [plain | {name: value} for name in self.settings for value in self.values[name][1:3]]
        beside = [sketch for sketch in beside if not self.refusal(sketch)]
        for name in self.settings:
            self._sift(name, plain, lambda value, name=name: (s | {name: value} for s in (*anchors, *beside)))
        self.settings = {
            name: settings for name, settings in self.settings.items() if settings[self.values[name][-1]]
        }
        self.values = {axis: self.values[axis] for axis in (*SIZES, *self.settings)}
        longest = max(anchors, key=lambda sketch: sketch["keys"])
        for axis in SIZES:

            def trials(value: Any, axis: str = axis) -> Iterator[Sketch]:
                if axis in ("queries", "keys"):
                    yield plain | {"queries": value, "keys": value}
                yield from (
                    sketch | {axis: value} for sketch in (longest, self._draw.choice(anchors + beside))
                )

            self._sift(axis, plain, trials)
        for regime in REGIMES:
            if regime.spread is not None:
                self._find_anchor(regime, plain)
        if reason := self.reasons.get("chunked prefill"):  # the plain case stands in for it
            self.reasons[ANY_SIZES.name] = reason

    def _sift(self, axis: str, plain: Sketch, trials: Callable[..., Iterator[Sketch]]) -> None:
        """Keeps the values that the kernel takes in one of their `trials`."""
        taken, lucky, misses = set(), plain, 0
        for value in dict.fromkeys(self.values[axis]):
            # Most refused values are refused everywhere, so only the first few get every trial.
            for trial in islice(chain([lucky | {axis: value}], trials(value)), None if misses < 2 else 5):
                if not (reason := self.refusal(trial)):
                    taken.add(value)
                    lucky = trial if axis in self.settings else plain
                    others = (name for name in self.settings if name != axis and trial[name] != plain[name])
                    self._partners[axis, value] = {name: trial[name] for name in others}
                    break
                self.reasons.setdefault(axis, reason)
            misses += value not in taken
        self.values[axis] = [value for value in self.values[axis] if value in taken] or [plain[axis]]

    def _find_anchor(self, regime: Regime, plain: Sketch) -> None:
        usual, spread = self._usual(regime), regime.spread or BatchKind.EVEN
        if reason := lacks(spread, self.claims):
            self.reasons[regime.name] = reason
            return
        plain = plain | {"spread": spread}
        for name in self.settings:
            if carries(self.features[name], spread, self.claims):
                plain[name] = self.values[name][-1]
        for trial in islice(self._near_plain(regime, plain, usual), _TRIES_FOR_A_REGIME):
            if reason := self.refusal(trial):
                self.reasons.setdefault(regime.name, reason)
            elif regime in regimes_of(self.case(trial)):
                self.anchors[regime] = self.repair(
                    trial | {name: plain[name] for name in self.settings}, trial
                )
                self.reasons.pop(regime.name, None)
                return
        self.reasons.setdefault(regime.name, "it takes no such sizes")

    def _near_plain(self, regime: Regime, plain: Sketch, usual: dict[str, list[Any]]) -> Iterator[Sketch]:
        """Cases of the regime, which differ from the plain one in more and more."""
        if not all(usual.values()):
            return
        start = plain | {axis: _nearest(usual[axis], plain[axis]) for axis in ("queries", "keys", "batch")}
        others = [axis for axis in usual if axis not in ("queries", "keys")]
        for turn in range(10 * _TRIES_FOR_A_REGIME):
            axes = self._draw.sample(others, min(turn // 4, 1 + turn % 3)) + (
                ["queries", "keys"] if turn > 0 else []
            )
            trial = start | self._redrawn(usual, axes)
            trial |= {"queries": trial["keys"]} if regime.cached is False else {}
            if regime.has_sizes(trial):
                yield trial

    def _usual(self, regime: Regime) -> dict[str, list[Any]]:
        """Each axis's values, with the small and round ones, which most kernels take, many times over."""
        usual = {}
        for axis in self.values:
            values = self.ladder(regime, axis)
            if axis in SIZES:
                round_ones = [value for value in dict.fromkeys(values) if _is_round(value)]
                round_ones = round_ones if axis == "heads" else round_ones[:11]
                values = values + round_ones * (6 * len(values) // max(len(round_ones), 1))
            usual[axis] = values if axis in SIZES else values + values[:1] * (len(values) // 2)
        return usual

    def _redrawn(self, usual: dict[str, list[Any]], axes: Sequence[str]) -> Sketch:
        return {axis: self._draw.choice(usual[axis]) for axis in axes}


def varied_features(fixed_model: bool) -> list[Feature]:
    """A model fixes the attention itself, and leaves how it is stored, returned and called."""
    return [f for f in FEATURES if not fixed_model or not 10 <= f.stage < 50 or f.key == "return_lse"]


def _kind(reason: str) -> str:
    """A reason may quote the size that it refuses."""
    return re.sub(r"\d+", "N", reason)


def _is_round(value: int | tuple[int, int]) -> bool:
    return value.bit_count() == 1 if isinstance(value, int) else all(map(_is_round, value))


def _nearest(values: list[Any], wanted: Any) -> Any:
    def distance(value: Any) -> float:
        pairs = [(value, wanted)] if isinstance(wanted, int) else zip(value, wanted, strict=True)
        return sum(max(one / other, other / one) for one, other in pairs)

    return min(values, key=distance)


def _near(wanted: Sketch, step: tuple[str, ...]) -> Iterator[Sketch]:
    """The step itself, and then the usual ways in which one length depends on another size."""
    yield {axis: wanted[axis] for axis in step}
    if len(step) > 1:
        queries, keys = wanted["queries"], wanted["keys"]
        for tile in (16, 64, 256, 1 << keys.bit_length()):
            whole = -(-keys // tile) * tile
            yield {"queries": whole if queries == keys else queries, "keys": whole}
        yield from ({"keys": keys}, {"queries": queries}, {"queries": queries, "keys": queries})
