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
_SHARES_OF_V = 8
_NEAR_THE_TOP = 3.0
_MOST_ELEMENTS = 1 << 24
_SPACED_KEYS = 32
"""The most that a row favours. A bf16 sum of so many is still good to a fifth."""
_OTHER_BIT, _MOST_BITS = -32.0, 14
"""What each wrong bit of a key's index takes from its score. All together they stay in fp16's range."""


def _peaks(draw: Draw) -> Values:
    """Each key has a random rank, and each rank is rarer than the last. Channel c of K lowers the scores of
    all keys below rank c. A row uses the channel that leaves it the two highest ranks among those it sees."""
    keys, d = draw.group.keys, draw.problem.d
    q, v = draw.zeros(draw.q_shape), draw.normal(draw.v_shape, min(1.0, draw.loudest_value))
    if not keys or not draw.group.queries:
        return Values(q, draw.zeros(draw.k_shape), v)
    rarity = max(2.0, keys ** (1 / d))
    rank = (draw.uniform((keys,), 0, 1).log() / -math.log(rarity)).clamp_(max=min(d, 127)).to(torch.int8)
    k = draw.uniform((*draw.k_shape[:3], 1), _lowest_score(draw), 0)
    k = k.where(rank[:, None] >= draw.indices(d), _FAR_BELOW)
    channel = (_highest_rank_seen(draw, rank).long() - 1).clamp_(min=0)
    # Each key has only some channels of V, so that a light one shows beside a heavy one.
    turn = draw.integers((*draw.k_shape[:3], 1), _SHARES_OF_V) + draw.indices(draw.problem.dv)
    v.masked_fill_(turn % min(_SHARES_OF_V, draw.problem.dv) > 0, 0)
    return Values(q.scatter_(3, channel[..., None], draw.unit), k, v)


def _lowest_score(draw: Draw) -> float:
    """Of a key with weight. Wide gaps show a wrong scale, but 8 bits hold only a narrow range of weights."""
    return -2.0 if draw.problem.arithmetic.weights.bits == 8 else -7.0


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


def _spaced(draw: Draw) -> Values:
    """A row favours the first key, the last, and evenly spaced ones that meet an edge of its mask. Each has
    a channel of V, so a lost tile empties a channel, and a wrong scale changes their ratios.

    Channels 2b and 2b + 1 of K lower the keys in whose index bit b is 1 and 0. A row uses one of each pair.
    """
    (_, queries, keys), bits = draw.group, min((draw.problem.d - 1) // 2, _MOST_BITS)
    key, bit = draw.indices(keys), draw.indices(bits)
    first, last = (edge[:, 0].expand(draw.q_shape[:3]) for edge in draw.tile(draw.indices(queries)).span())
    anywhere = draw.integers(draw.q_shape[:3], keys)
    targets = torch.stack([last, anywhere, last + 1, first, anywhere, first - 1], -1)
    target = targets.gather(-1, draw.by_row([0, 1, 2, 3, 4, 5]).long()[..., None])
    is_used = (_SPACED_KEYS << bit) < (last - first + 1)[..., None]
    q, k = draw.zeros(draw.q_shape), draw.zeros(draw.k_shape)
    for value in (0, 1):
        q[..., value : 2 * bits : 2] = (is_used & (target >> bit & 1 == value)) * draw.unit
        k[..., 1:-1, value : 2 * bits : 2] = (key[1:-1, None] >> bit & 1 != value) * _OTHER_BIT
    q[..., -1], k[..., -1] = draw.unit, draw.uniform(draw.k_shape[:3], _lowest_score(draw), 0)
    step = 1 << int(is_used.sum(-1).amax()) if queries else 1
    code = 2 + (key // step + key % step) % max(draw.problem.dv - 2, 1)
    code[:1], code[-1:] = 0, 1
    return Values(q, k, draw.coded_values(code, min(1.0, draw.loudest_value)))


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
SPACED = Probe(
    name="spaced",
    build=_spaced,
    order=26,
    exact_q=True,
    coded=True,
    always=True,
    keeps_scores_small=True,
    applies=_has_coarse_long_sums,
)
