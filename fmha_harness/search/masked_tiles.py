"""Cases over several tiles of both queries and keys, above all each form of each mask, alone.

Only there does a kernel work out which tiles to skip and which to mask, and a drawn case that large is rare.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product, zip_longest
from random import Random

from fmha_harness.attention.feature import Feature
from fmha_harness.search.axes import Sketch
from fmha_harness.search.drawing import Drawer
from fmha_harness.search.relations import redrawn, with_each_size

_PAST_A_TILE, _SEVERAL_TILES = range(140, 200), range(260, 560)
_TILE, _BESIDE_A_TILE = 128, (1, 0, -1, 2)


def several_of_each(drawer: Drawer, draw: Random) -> Iterator[Sketch]:
    """Several tiles, sequences, KV heads and heads in a group, all at once, with each feature.

    A term of an offset counts only where its index is not 0, and a drawn case can seldom afford them all.
    """
    space = drawer.space
    small = space.smallest()
    sizes = [size for size in space.values["queries"] if size in _PAST_A_TILE]
    changes = [space.causal, {}, *drawer.crossings(small)] if sizes else []
    for at, change in enumerate(changes):
        length = draw.choice(sizes)
        wanted = {"queries": length, "keys": length + 128 * (at % 2), "batch": 2, "heads": (4, 2)}
        yield space.repair(small | change | wanted | {"seed": drawer.seed()}, small)


def masked_tiles(drawer: Drawer, draw: Random) -> list[Sketch]:
    """The features take turns, so that each has some if not all can be afforded."""
    space = drawer.space
    small = space.smallest()
    sizes = [size for size in space.values["queries"] if size in _SEVERAL_TILES]
    causal = space.causal

    def at_tile_edges(name: str) -> Iterator[Sketch]:
        """A bound that is one off skips a tile, or misses one, only where it falls on the tile's edge."""
        prefill = [dict.fromkeys(("queries", "keys"), draw.choice(sizes))] if sizes else []
        decode = {"queries": 1, "keys": draw.choice(_SEVERAL_TILES) | 1}
        for more, shape in product(_BESIDE_A_TILE[:: 2 if space.claims.compiles else 1], [*prefill, decode]):
            starts = (small | shape | change | {"seed": drawer.seed()} for change in ({}, causal))
            found = (list(with_each_size(space, start, name, _TILE + more)) for start in starts)
            yield from next(filter(None, found), ())

    def of_feature(name: str) -> Iterator[Sketch]:
        yield from at_tile_edges(name)
        values = [value for value in space.values[name] if space.settings[name][value] and sizes]
        changes = [{name: value} for value in values] + [{name: value} | causal for value in values[::2]]
        for change in draw.sample(changes, len(changes) // (3 if space.claims.compiles else 1)):
            fewer, more = sorted(draw.choices(sizes, k=2))
            queries, keys = draw.choice(
                [(more, more), (more, more), (fewer, more), (fewer, more), (more, fewer)]
            )
            wanted = small | change | {"queries": queries, "keys": keys, "seed": drawer.seed()}
            sketch = space.repair(wanted, small, name)
            if sketch[name] == change[name] and sketch["queries"] == queries:
                yield redrawn(space, sketch, name, (queries // 2, keys - queries), draw)

    masks = [name for name in drawer.optional if name not in causal and _may_hide(space.features[name])]
    turns = zip_longest(*map(of_feature, masks))
    return [sketch for turn in turns for sketch in turn if sketch]


def _may_hide(feature: Feature) -> bool:
    return feature.overrides("span") or feature.overrides("visible")
