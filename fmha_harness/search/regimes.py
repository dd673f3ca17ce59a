"""The regimes in which kernels are used. A dispatcher has other code for each."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.lengths import MOST_SMS, tiles_of
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length
from fmha_harness.search.axes import Sketch
from fmha_harness.search.spreads import BatchKind, lacks, spread_of

_END = 1 << 62
_ANY, _ONE, _FEW, _MANY = range(_END), range(1, 2), range(2, 17), range(17, _END)
_SEVERAL = range(2, _END)


@dataclass(frozen=True, eq=False)
class Regime:
    name: str
    share: int
    """Of the cases, in proportion to the others'."""
    _: KW_ONLY
    queries: range = _ANY
    keys: range = _ANY
    """Of the longest sequence."""
    batch: range = _ANY
    cached: bool | None = None
    """True: there are more keys than queries. False: as many."""
    spread: BatchKind | None = None
    tiles: int = 0
    """The least number of tiles of query rows, over all heads and sequences."""

    def has_sizes(self, sketch: Sketch) -> bool:
        queries, keys, batch = sketch["queries"], sketch["keys"], sketch["batch"]
        return (
            queries in self.queries
            and keys in self.keys
            and batch in self.batch
            and (self.cached is None or (keys > queries if self.cached else keys == queries))
            and batch * sketch["heads"][0] * tiles_of(queries) >= self.tiles
        )


REGIMES = (
    Regime(
        "shared prefix pages", 2, keys=range(64, _END), batch=_SEVERAL, cached=True, spread=BatchKind.SHARED
    ),
    Regime(
        "mixed prefill and decode", 3, queries=_SEVERAL, keys=_SEVERAL, batch=_SEVERAL, spread=BatchKind.MIXED
    ),
    Regime("long decode", 4, queries=_ONE, keys=range(2048, _END)),
    Regime("large-batch decode", 3, queries=_ONE, keys=_SEVERAL, batch=range(32, _END)),
    Regime("ragged decode", 2, queries=_ONE, keys=_SEVERAL, batch=_SEVERAL, spread=BatchKind.RAGGED),
    Regime("decode", 5, queries=_ONE),
    Regime("speculative decode", 9, queries=_FEW, cached=True),
    Regime("many short sequences", 2, keys=range(1, 65), batch=range(24, _END)),
    Regime("more tiles than SMs", 2, queries=_MANY, keys=_MANY, tiles=MOST_SMS + 1),
    Regime("chunked prefill", 6, queries=_MANY, keys=range(256, _END), cached=True),
    Regime("batched prefill", 2, queries=range(128, _END), batch=_SEVERAL, cached=False),
    Regime("prefill", 8, queries=_SEVERAL, cached=False),
    Regime("cross attention", 5),
)
"""From the most particular. The last holds every case."""
ANY_SIZES = REGIMES[-1]


def regimes_of(case: FmhaArgs, claims: Claims | None = None) -> list[Regime]:
    """All that a case lies in. Only one that lies in no other counts for the last."""
    sizes = {
        "queries": query_length(case),
        "keys": case.seq_len,
        "batch": case.batch,
        "heads": (case.num_head,),
    }
    spread = spread_of(case)
    if claims and lacks(spread, claims):  # the kernel saw each sequence alone
        spread = BatchKind.EVEN
    found = [regime for regime in REGIMES if regime.spread in (None, spread) and regime.has_sizes(sizes)]
    return found[:-1] or found


def regime_of(case: FmhaArgs) -> str:
    """The name of the most particular regime that a case lies in."""
    return regimes_of(case)[0].name
