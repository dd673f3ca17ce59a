"""Builds a tier's cases for one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from random import Random

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import sequence_groups
from fmha_harness.contract.limits import refusal
from fmha_harness.errors import CaseError
from fmha_harness.search import specials
from fmha_harness.search.axes import Reach, Setting, Sketch
from fmha_harness.search.cost import cost, whole_cost
from fmha_harness.search.drawing import Aim, Drawer, Drawn
from fmha_harness.search.large_indices import far_offsets, far_positions, long_prompts
from fmha_harness.search.masked_tiles import masked_tiles, several_of_each
from fmha_harness.search.relations import deceptive_batches
from fmha_harness.search.sequences import pairs
from fmha_harness.search.space import Refusal, Space, varied_features

_BRIEF = Aim()


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A tier is one or more of these. Each has values of its own, and aims at what the earlier ones left."""

    cases: int
    allowance: tuple[float, float]
    """The least and the most that a case's size may cost. Most cases are near the least."""
    reach: Reach
    thorough: int = 1
    """The cases of each regime that get every probe."""
    pairs: int = 1
    variants: int = 32
    """What a kernel that compiles may be asked to build."""
    specials: Sequence[Setting] = ()
    marks: Sequence[int] = ()
    """Positions that a few cases go just past."""
    prompt: int = 0
    """A length of self-attention that a few cases go just past."""
    aim: Aim = _BRIEF


SMOKE = Stage(
    cases=345,
    allowance=(5, 250),
    reach=Reach(2048, 32768, 256, 160),
    specials=specials.SMOKE,
    marks=(1 << 15, 1 << 16),
    prompt=2048,
)
STANDARD = Stage(
    cases=1800,
    allowance=(24, 2000),
    reach=Reach(4096, 131072, 1024, 256),
    thorough=6,
    pairs=4,
    variants=64,
    specials=specials.STANDARD,
    marks=(1 << 15, 1 << 16, 1 << 17),
    prompt=4096,
    aim=Aim(suspects=256_000, masks=(0, 0, 1, 1, 1, 2, 2, 2, 3)),
)
FULL = replace(
    STANDARD,
    cases=3000,
    allowance=(32, 4000),
    thorough=24,
    pairs=8,
    variants=160,
    specials=specials.FULL,
    marks=(1 << 18,),
    prompt=8192,
)
TIERS = {"smoke": (SMOKE,), "standard": (SMOKE, STANDARD), "full": (SMOKE, STANDARD, FULL)}

_TAIL = 0.85
"""The exponent of the allowances' power law."""
_LARGE_SHARE = 0.2
_ADDED_SHARE = 0.12
"""The most that each kind of aimed case may add to the cost of the drawn ones."""
_PROMPT_WEIGHT = 8
"""Long prompts get less of that: a kernel that keeps all its scores takes longer than their cost says."""
_FEATURE_BREADTH, _LEAST_BREADTH, _MOST_BREADTH = 0.185, 0.75, 1.8
"""A kernel with more features gets more cases, and larger ones, since fewer of them fit into one case."""
_THOROUGH_COST, _MOST_THOROUGH_COST = 2.0, 100.0
_GPU_SPEED = 16
"""A GPU affords larger cases in the same time. This is well below the ratio of memory bandwidths."""


class Builder:
    def __init__(
        self,
        claims: Claims,
        ask: Refusal,
        *,
        seed: int,
        fixed: Setting,
        model: Setting | None = None,
        share: float = 1.0,
        oracle: bool = True,
        gpu: bool = False,
    ) -> None:
        """`fixed` and `model` hold for every case. `share` scales their number. A binary has no `oracle`."""
        self._claims, self._ask, self._seed, self._model = claims, ask, seed, model
        self._fixed, self._share, self._oracle, self._gpu = (model or {}) | fixed, share, oracle, gpu
        self._quick = {"probe": "quick"} if oracle else {}
        self.drawers: list[Drawer] = []
        self.sketches: dict[FmhaArgs, Sketch] = {}
        """Of the drawn cases of the last stage."""
        self._earlier: list[Sketch] = []

    @property
    def has_model(self) -> bool:
        return bool(self._model)

    def build(self, stage: Stage) -> list[FmhaArgs]:
        """Plain cases first, so that a gross fault has a plain failure. The rest follow by promise."""
        draw = Random(f"{self._seed} {len(self.drawers)} {self._model or None}")
        varied = varied_features(bool(self._model))
        space = Space(self._claims, self._ask, self._fixed, stage.reach, draw, varied)
        variants = stage.variants if self._claims.compiles else None
        seed = None if self._oracle else self._seed
        drawer = Drawer(space, draw, seed=seed, variants=variants, aim=stage.aim)
        self.drawers.append(drawer)
        self.sketches = {}
        if space.plain is None:
            return list(space.refused.values())
        for sketch in self._earlier:
            drawer.discount(sketch)
        opening = list(self._opening(drawer, space.plain)) if len(self.drawers) == 1 else []
        # These are chosen first, since a kernel that compiles then keeps to the variants that it has.
        aimed = self._aimed(drawer, stage, draw) if self._oracle and stage.marks and not self._model else []
        drawn = sorted(
            self._drawn(drawer, stage, draw), key=lambda one: -one.exposed / whole_cost(one.sketch)
        )
        self.sketches = {space.case(one.sketch, **self._quick): one.sketch for one in drawn}
        self._earlier += self.sketches.values()
        regimes = list(space.anchors) * stage.thorough * self._oracle
        small = [drawer.best([regime] * 3, _THOROUGH_COST, all_rows=True) for regime in regimes]
        thorough = [
            space.case(sketch) for sketch in small if cost(sketch, all_rows=True) < _MOST_THOROUGH_COST
        ]
        sequences = list(pairs(drawer, draw, stage.pairs)) if self._oracle else []
        particular = [] if self._model else list(self._specials(space, space.plain, stage))
        budget = _ADDED_SHARE * sum(map(whole_cost, self.sketches.values()))
        kinds = (thorough, sequences, particular, *(list(_affordable(some, budget)) for some in aimed))
        others = [case for turn in zip_longest(*kinds) for case in turn if case]
        cases = dict.fromkeys([*opening, *_woven(list(self.sketches), others), *space.refused.values()])
        # Fitting a case without keys to a kernel for self-attention leaves no output to compare.
        return [case for case in cases if any(group.queries for group in sequence_groups(case))]

    def _aimed(self, drawer: Drawer, stage: Stage, draw: Random) -> list[list[tuple[FmhaArgs, float]]]:
        """Kinds of case that a draw would rarely give. Each case comes with its cost."""
        space = drawer.space

        def priced(sketches: Iterable[Sketch], weight: float = 1) -> list[tuple[FmhaArgs, float]]:
            return [(space.case(sketch, **self._quick), weight * whole_cost(sketch)) for sketch in sketches]

        return [
            priced(far_positions(drawer, stage.marks, draw)),
            priced(
                [*several_of_each(drawer, draw), *deceptive_batches(space, draw), *masked_tiles(drawer, draw)]
            ),
            [(case, 0) for case in far_offsets(drawer, draw)],
            priced(long_prompts(drawer, stage.prompt, draw), _PROMPT_WEIGHT),
        ]

    def _opening(self, drawer: Drawer, plain: Sketch) -> Iterator[FmhaArgs]:
        """With every probe: the plainest case, each precision, and each feature alone."""
        space = drawer.space
        plain = plain | {"seed": self._seed}
        yield space.case(plain)
        small = space.repair(plain | {"batch": 1, "dims": space.values["dims"][0]}, plain)
        for name in space.settings:
            feature = space.features[name]
            settings = [small | {name: value} for value in space.values[name] if value != plain[name]]
            taken = [sketch for sketch in settings if not space.refusal(sketch)]
            if name != "precision":
                taken = [sketch for sketch in taken if feature.has_effect(space.case(sketch))] or taken
                taken = taken[len(taken) // 2 :][:1]
            yield from map(space.case, taken)

    def _drawn(self, drawer: Drawer, stage: Stage, draw: Random) -> Iterator[Drawn]:
        space = drawer.space
        breadth = min(max(_FEATURE_BREADTH * len(drawer.optional), _LEAST_BREADTH), _MOST_BREADTH)
        count = stage.cases * self._share * breadth / (1.3 if self._claims.compiles else 1)
        # A kernel with only large heads, or many, would have nothing left for its lengths.
        least = {"queries": 1, "keys": 1024, "batch": 1, "heads": space.values["heads"][0]}
        weight = cost(least | {"dims": space.values["dims"][0]}) ** 0.4
        scale = breadth * max(weight, 1) * (_GPU_SPEED if self._gpu else 1)
        low, high = stage.allowance
        steps = int(count)
        allowances = [scale * min(low * (steps / (step + 0.5)) ** _TAIL, high) for step in range(steps)]
        large, all_rows = int(steps * _LARGE_SHARE), not self._oracle
        yield from (drawer.draw_large(allowance, all_rows=all_rows) for allowance in allowances[:large])
        for allowance, regime in zip(allowances[large:], drawer.regimes(), strict=False):
            yield drawer.draw(regime, allowance, all_rows=all_rows)
        while owed := drawer.uncovered_regimes():
            yield from (drawer.draw(regime, scale * low) for regime in owed)

    def _specials(self, space: Space, plain: Sketch, stage: Stage) -> Iterator[FmhaArgs]:
        """Each gives up the sizes that the kernel refuses, if that helps."""
        settings = list(stage.specials)
        drops = "dropout_p" in self._claims.features
        if len(self.drawers) == 1:
            settings += chain.from_iterable(feature.specials(self._claims) for feature in FEATURES)
            settings += () if self._oracle else specials.BINARY
            settings += specials.DROPOUT * drops + specials.BACKWARD * bool(self._fixed.get("backward"))
        settings += specials.HUGE_DROPOUT * (drops and stage is FULL)
        plain = plain | {"seed": self._seed}
        own = space.case(plain)._asdict()
        for setting in settings:
            setting = {"seq_len_q": None} | setting
            if not self._oracle and setting.get("probe") in ("quick", "noise"):
                setting = setting | {"probe": None}
            # A few queries on many keys must not grow into self-attention of that length.
            would_grow = own["seq_len_q"] is None and setting.get("seq_len", 0) > stage.reach.queries
            yielded = [fields for fields in _YIELDED if not (would_grow and "seq_len_q" in fields)]
            forms = [setting | {name: own[name] for name in fields} for fields in yielded]
            if taken := next((form for form in forms if not space.refusal(plain, **form)), None):
                yield space.case(plain, **taken)
            elif (reason := space.refusal(plain, **setting)) and "no parameter" not in reason:
                with suppress(CaseError):  # it excludes something that the kernel always has
                    space.refused.setdefault(reason, space.case(plain, **setting))


_HEADS, _DIMS = ("num_head", "num_kv_heads"), ("head_dim", "head_dim_v")
_YIELDED = ((), _DIMS, _HEADS, _HEADS + _DIMS, ("seq_len_q",), ("seq_len_q", *_HEADS, *_DIMS))


def _affordable(cases: list[tuple[FmhaArgs, float]], budget: float) -> Iterator[FmhaArgs]:
    """The first in any case."""
    for at, (case, price) in enumerate(cases):
        if not at or price <= max(budget, 0):
            budget -= price
            yield case


def _woven(many: list[FmhaArgs], few: list[FmhaArgs]) -> Iterator[FmhaArgs]:
    """One of the few after every three of the many, which are cheaper by about that much."""
    rest = iter(many)
    for case in few:
        yield from (*islice(rest, 3), case)
    yield from rest


def build_tier(
    name: str,
    claims: Claims,
    admits: Callable[[FmhaArgs], bool],
    *,
    seed: int = 0,
    fixed: Setting | None = None,
) -> list[FmhaArgs]:
    """A tier without a runner. It ends with a few cases that `admits` refuses."""

    def ask(case: FmhaArgs) -> str | None:
        return None if admits(case) else refusal(case, claims) or "it is refused"

    builder = Builder(claims, ask, seed=seed, fixed=fixed or {})
    return list(dict.fromkeys(case for stage in TIERS[name] for case in builder.build(stage)))
