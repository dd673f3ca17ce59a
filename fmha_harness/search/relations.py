"""Draws a case's numbers against each other, where a list of values would miss the relation that matters.

A window, chunk, page or capacity falls below, at or above each length, or between two. A length falls on or
beside a multiple of such a number, or equals another size. Each change is kept only if the kernel takes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from random import Random

from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import sequence_groups
from fmha_harness.search.axes import Setting, Sketch
from fmha_harness.search.cost import CALL, cost, page_cost
from fmha_harness.search.regimes import Regime
from fmha_harness.search.space import Space
from fmha_harness.search.spreads import BatchKind, carries, lacks

_REDRAWN, _COINCIDING, _OF_LENGTHS = 0.6, 0.3, 0.3
"""The shares of cases in which a feature's sizes are redrawn, it has a coincidence, and a length has one."""
_BESIDE = (-1, 0, 0, 1)
_MOST_CHANGE = 2
"""The factor by which a coincidence may move a size, which was chosen with care."""


def related(space: Space, sketch: Sketch, draw: Random, *, coincidences: bool) -> Sketch:
    """With the sizes of its features drawn against its lengths."""
    groups = sequence_groups(space.case(sketch))
    lengths = [size for _, queries, keys in groups for size in (queries, keys, keys - queries)]
    for name in switched_on(space, sketch):
        if draw.random() < _REDRAWN:
            sketch = redrawn(space, sketch, name, lengths, draw)
        if coincidences and draw.random() < _COINCIDING:
            settings = space.features[name].coincidences(space.case(sketch))
            sketch = changed(space, sketch, name, draw.choice(settings)) if settings else sketch
    return sketch


def switched_on(space: Space, sketch: Sketch) -> list[str]:
    return [name for name, settings in space.settings.items() if settings[sketch[name]]]


def redrawn(space: Space, sketch: Sketch, name: str, marks: Sequence[int], draw: Random) -> Sketch:
    """A later size of 0 stays, so that a window which ends at the query still does."""
    for at, size in enumerate(size for size in space.features[name].sizes if size.counts_keys):
        case = space.case(sketch)
        if (old := size.read(case)) or (old == 0 and not at):
            sketch = changed(space, sketch, name, size.write(case, max(_near(marks, draw), size.least, 1)))
    return sketch


def with_each_size(space: Space, sketch: Sketch, name: str, value: int) -> Iterator[Sketch]:
    """For each number of keys that the feature has, a case in which it is `value`, if the kernel takes one.

    It starts from the sketch's own setting of the feature, and then from the others.
    """
    for size in (size for size in space.features[name].sizes if size.counts_keys):
        for start in (sketch | {name: other} for other in (sketch[name], *space.values[name][::-1])):
            if space.refusal(start) or not size.read(case := space.case(start)):
                continue
            if (trial := changed(space, start, name, size.write(case, value))) is not start:
                yield trial
                break


def changed(space: Space, sketch: Sketch, name: str, setting: Setting) -> Sketch:
    """With that on top of the feature's own setting, unless it is refused or too dear."""
    value, earlier = sketch["related"].get(name, (None, {}))
    setting = (earlier if value == sketch[name] else {}) | setting
    trial = sketch | {"related": sketch["related"] | {name: (sketch[name], setting)}}
    is_dear = page_cost(sketch, setting.get("tokens_per_block", 0)) > CALL + cost(sketch) / 2
    return sketch if is_dear or space.refusal(trial) else trial


def _near(marks: Sequence[int], draw: Random) -> int:
    marks = sorted({mark for mark in marks if mark > 0}) or [1]
    any_size = int(marks[-1] ** draw.random())
    tile = 1 << max(any_size.bit_length() - draw.randint(1, 3), 0)
    between = draw.randint(*draw.choice(list(pairwise([0, *marks]))))
    at_a_mark = draw.choice(marks) + draw.choice((-2, -1, *_BESIDE))  # a side of n - 1 sees n keys
    kinds = (at_a_mark, between, any_size, any_size // tile * tile + draw.choice(_BESIDE))
    return draw.choices((*kinds, draw.randint(marks[-1], 2 * marks[-1])), (7, 5, 3, 4, 1))[0]


def coinciding(space: Space, sketch: Sketch, regime: Regime, draw: Random) -> Sketch:
    """Now and then with one size moved a little, onto or beside another."""
    if draw.random() > _OF_LENGTHS:
        return sketch
    moves = [
        (axis, value)
        for axis, value in _moves(space, space.case(sketch), sketch, draw)
        if value != sketch[axis] and max(value / sketch[axis], sketch[axis] / max(value, 0.1)) <= _MOST_CHANGE
    ]
    for axis, value in draw.sample(moves, min(len(moves), 3)):
        trial = sketch | {axis: value}
        trial |= {"queries": value, "keys": value} if regime.cached is False and axis != "batch" else {}
        is_cheap = cost(trial) <= 1.2 * cost(sketch) + CALL
        if regime.has_sizes(trial) and is_cheap and not space.refusal(trial):
            return trial
    return sketch


def deceptive_batches(space: Space, draw: Random) -> Iterator[Sketch]:
    """Each look of a ragged batch, in a prefill, a chunk and a decode, with and without a causal mask."""
    if lacks(BatchKind.RAGGED, space.claims):
        return
    ragged = space.smallest() | {"spread": BatchKind.RAGGED, "batch": 5}
    for name, feature in space.features.items():
        if name in space.settings and carries(feature, BatchKind.RAGGED, space.claims):
            ragged[name] = space.values[name][:2][-1]
    causal = [{}, *({name: space.values[name][-1]} for name in space.settings if name == "causal")]
    keys = draw.randrange(70, 150)
    for queries, looks in ((keys, 3), (3, 2), (1, 1)):
        for look, mask in product(range(looks), causal if queries > 1 else [{}]):
            sketch = (
                ragged
                | mask
                | {"queries": queries, "keys": keys, "look": look, "seed": draw.randrange(1, 999)}
            )
            if not space.refusal(sketch):
                yield sketch


def _moves(space: Space, case: FmhaArgs, sketch: Sketch, draw: Random) -> Iterator[tuple[str, int]]:
    queries, keys, batch = sketch["queries"], sketch["keys"], sketch["batch"]
    for count in (
        count for name in switched_on(space, sketch) for count in space.features[name].counts(case)
    ):
        for axis, start in (("keys", 0), ("keys", queries), ("queries", 0)):
            multiple = max(round((sketch[axis] - start) / count), 1) * count
            yield axis, start + multiple + draw.choice(_BESIDE)
    for axis in ("queries", "keys", "batch"):
        yield from ((axis, size) for size in {*sketch["heads"], *sketch["dims"], batch})
    yield from (("queries", keys - 1), ("queries", keys + 1), ("keys", queries + 1), ("keys", 2 * queries))
