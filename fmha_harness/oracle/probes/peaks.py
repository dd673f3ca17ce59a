"""A few keys have all of a row's weight, so that even 16-bit sums over thousands of keys can be judged."""

import math

import torch
from torch import Tensor

from fmha_harness.oracle.draw import Draw
from fmha_harness.oracle.probes import Probe, Values
from fmha_harness.oracle.problem import Problem

_FAR_BELOW = -128.0
"""About the score of the other keys. Even under a softcap of 30, their weights add up to no roundoff."""
_SHORT_ROW = 128
_NEAR_THE_TOP = 3.0
_MOST_ELEMENTS = 1 << 24


def _peaks(draw: Draw) -> Values:
    """Each key has a random rank, and each rank is rarer than the last. Channel c of K lowers the scores of
    all keys below rank c. A row uses the channel that leaves it the two highest ranks among those it sees."""
    keys, d = draw.group.keys, draw.problem.d
    q, v = draw.zeros(draw.q_shape), draw.normal(draw.v_shape, min(1.0, draw.loudest_value))
    if not keys or not draw.group.queries:
        return Values(q, draw.zeros(draw.k_shape), v)
    rarity = max(2.0, keys ** (1 / d))
    rank = (draw.uniform((keys,), 0, 1).log() / -math.log(rarity)).clamp_(max=min(d, 127)).to(torch.int8)
    k = draw.uniform((*draw.k_shape[:3], 1), -1, 0).where(rank[:, None] >= draw.indices(d), _FAR_BELOW)
    channel = (_highest_rank_seen(draw, rank).long() - 1).clamp_(min=0)
    return Values(q.scatter_(3, channel[..., None], draw.unit), k, v)


def _highest_rank_seen(draw: Draw, rank: Tensor) -> Tensor:
    """[batch, heads, queries]. A key that a bias puts far down does not count as seen."""
    (batch, queries, keys), problem = draw.group, draw.problem
    shape = (batch, problem.kv_heads, problem.heads // problem.kv_heads, -1)
    parts = []
    for rows in draw.indices(queries).split(max(1, _MOST_ELEMENTS // (batch * problem.heads * keys))):
        tile = draw.tile(rows)
        seen = tile.visible()
        if any(feature.overrides("score") for feature in tile.features):
            added = tile.scored(draw.zeros((1, 1, 1, len(rows), keys)).double()).where(seen, -math.inf)
            seen = seen & (added >= added.amax(-1, keepdim=True) - _NEAR_THE_TOP)
        parts.append((seen * rank).amax(-1).expand(shape))
    return torch.cat(parts, -1).flatten(1, 2)


def _has_coarse_long_sums(problem: Problem) -> bool:
    is_coarse = problem.arithmetic.narrow or problem.arithmetic.weights.bits == 8
    return is_coarse and any(group.keys > _SHORT_ROW for group in problem.groups)


PEAKS = Probe(
    name="peaks",
    build=_peaks,
    order=25,
    exact_q=True,
    always=True,
    keeps_scores_small=True,
    gradients=True,
    applies=_has_coarse_long_sums,
)
