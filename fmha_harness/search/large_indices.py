"""Cases whose indices outgrow 16, 24 and 32 bits, at little cost: a few queries on many keys of one small
head, and short sequences at the end of memory that is never touched."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from random import Random

from fmha_harness.attention.features.run import FAR_PROBES
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.search.axes import Sketch
from fmha_harness.search.cost import cost
from fmha_harness.search.drawing import Drawer
from fmha_harness.search.relations import redrawn, switched_on, with_each_size
from fmha_harness.search.spreads import BatchKind, lacks

_SLICES = 5
"""Along the axis that reaches far. With so many, each stride fits in 32 bits and the last offset does not."""
_FEW_QUERIES = (2, 3, 5, 8)


def far_positions(drawer: Drawer, marks: Sequence[int], draw: Random) -> list[Sketch]:
    """Decode and a few queries just past each mark, with every feature. The most telling come first."""
    space = drawer.space
    small = space.smallest() | {"seed": drawer.seed()}

    def past(mark: int, queries: int, change: Sketch) -> Iterator[Sketch]:
        beyond = draw.randrange(20, 200)
        sizes = {"queries": queries, "keys": mark + beyond}
        tiles = {"queries": -(-queries // 128) * 128, "keys": mark + 256}
        if base := next((small | some for some in (sizes, tiles) if not space.refusal(small | some)), None):
            wanted = base | change | {"seed": drawer.seed()}
            if queries > 1 and not lacks(BatchKind.RAGGED, space.claims):
                wanted |= {"batch": 2, "spread": BatchKind.RAGGED}
            sketch = space.repair(wanted, base)
            for name in switched_on(space, sketch):  # so that a window or a chunk may span the mark
                sketch = redrawn(space, sketch, name, (2 * beyond, 8 * beyond), draw)
            yield sketch

    changes = [{}, *drawer.crossings(small | {"queries": _FEW_QUERIES[-1], "keys": marks[0]})]
    found = [
        sketch
        for turn in range(len(marks) + 1)
        for at, change in enumerate(changes)
        for sketch in past(
            marks[(at + turn - 1) % len(marks)], draw.choice(_FEW_QUERIES) if turn == 1 else 1, change
        )
    ]
    rows = small | {"queries": marks[-1] + draw.randrange(20, 200), "keys": draw.randrange(2, 12)}
    longest = small | {"queries": 1, "keys": marks[0] * 5 // 4}
    wide = (s for name in space.settings for s in with_each_size(space, longest, name, marks[0] + 100))
    # With one of everything else, a long path could leave out the offset of a sequence or a head unseen.
    several = small | {"queries": 1, "keys": marks[0] + 1, "batch": 2, "heads": (8, 2)}
    first, others = len(changes), [sketch for sketch in (rows, several) if not space.refusal(sketch)]
    return [*found[:first], *others, *wide, *found[first:]]


def long_prompts(drawer: Drawer, mark: int, draw: Random) -> Iterator[Sketch]:
    """Self-attention just past `mark`, for which a drawn case has to give up its heads and its features.

    The first is as models run it, causal with grouped heads. The rest have each feature.
    """
    space = drawer.space
    small, lengths = space.smallest(), (mark + draw.randrange(20, 100), mark + 128, mark)
    prompts = (small | {"queries": length, "keys": length} for length in lengths)
    if base := next((prompt for prompt in prompts if not space.refusal(prompt)), None):
        for change in (space.causal, {}, *drawer.crossings(base)):
            yield space.repair(base | change | {"heads": (2, 1), "seed": drawer.seed()}, base)


def far_offsets(drawer: Drawer, draw: Random) -> Iterator[FmhaArgs]:
    """In each layout and with every feature, along the sequences; and once along the heads."""
    space = drawer.space
    small = space.smallest()
    by_batch = space.repair(small | {"batch": _SLICES}, small)
    shapes = [{"queries": 1, "keys": draw.randrange(70, 200)}, {"queries": 19, "keys": 70}, {}]
    bases = [space.repair(by_batch | shape, by_batch) for shape in shapes]
    sketches: list[tuple[Sketch, Sketch]] = [
        (bases[2], {}),
        (bases[0], {}),
        (small, {"heads": (_SLICES, _SLICES)}),
    ]
    sketches += [] if lacks(BatchKind.RAGGED, space.claims) else [(bases[2], {"spread": BatchKind.RAGGED})]
    for at, change in enumerate(drawer.crossings(bases[1])):
        sketches += [(bases[0], change), (bases[1 + at % 2], change)]
    for name in (name for name in space.settings if space.features[name].overrides("cache")):
        sketches += [(base, {name: value}) for base in bases[:2] for value in space.values[name][:2][-1:]]
    # With two slices, the stride itself outgrows 32 bits.
    sketches += [(small, {"batch": 2}), (small, {"batch": 2, "queries": 1, "keys": 1})]
    probes, refused = list(FAR_PROBES), None
    for at, (base, change) in enumerate(sketches):
        sketch = space.repair(base | change | {"seed": drawer.seed()}, base)
        # 2^32 shows all that 2^31 does, but a smaller GPU has no room for it.
        for probe in (probes[(at + at // 4) % 2], probes[0]):
            if cost(sketch) <= 4 * cost(bases[2]) + 20 and not space.refusal(sketch, probe=probe):
                yield space.case(sketch, probe=probe)
                break
        else:
            refused = sketch
    if refused:  # so that the report says why
        yield from (
            space.case(refused, probe=probe) for probe in probes if space.refusal(refused, probe=probe)
        )
