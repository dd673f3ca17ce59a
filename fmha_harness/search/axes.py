"""The axes along which the search moves, and the values that each is offered."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from fmha_harness.attention.claims import Claims, Sizes

Setting = dict[str, Any]
"""Some fields of a case."""
Sketch = dict[str, Any]
"""A case in the search's terms: a value for each of `SIZES`, a `spread`, a `seed`, and under each feature's
name the number of its setting. `heads` is a pair of query and KV heads, and `dims` a pair of d and dv.
`related` has, by a feature's name, the number of a setting and changes that hold along with it. `page` only
bears on its cost."""

SIZES = ("queries", "keys", "batch", "heads", "dims")


class Reach(NamedTuple):
    """The largest sizes on offer, unless the kernel declares larger ones."""

    queries: int
    keys: int
    batch: int
    heads: int


_ALL_UP_TO = 16
_GROUPS = (2, 2, 2, 3, 3, 4, 4, 4, 5, 6, 7, 8, 8, 9, 10, 12, 14, 16, 16, 20, 24, 32, 40, 48, 64, 71, 96, 128)
_KV_HEADS = (1, 1, 2, 3, 4, 5, 8, 16)
_PLAIN_HEADS = (
    *range(1, 17),
    1,
    1,
    2,
    2,
    3,
    4,
    4,
    8,
    20,
    24,
    25,
    28,
    32,
    33,
    40,
    48,
    56,
    64,
    71,
    96,
    128,
    160,
)
_HEAD_DIMS = (
    *range(16, 129, 8),
    20,
    36,
    100,
    32,
    64,
    64,
    64,
    128,
    128,
    128,
    136,
    160,
    192,
    224,
    256,
    256,
    320,
    512,
)
_UNEQUAL_DIMS = 14
"""How many pairs of d and dv are drawn."""
MODEL_HEADS: list[Sketch] = [
    {"heads": (heads, kv_heads), "dims": (d, dv)}
    for heads, kv_heads, d, dv in (
        (32, 8, 128, 128),  # Llama 3 8B
        (28, 4, 128, 128),  # Qwen2.5 7B
        (32, 8, 64, 64),  # Llama 3.2 1B
        (64, 8, 64, 64),  # gpt-oss
        (16, 8, 256, 256),  # Gemma 2 9B
        (32, 32, 96, 96),  # Phi-3 mini
        (71, 1, 64, 64),  # Falcon 7B
        (16, 16, 192, 128),  # DeepSeek V3 on 8 GPUs: prefill
        *((heads, 1, 576, 512) for heads in (16, 64, 128)),  # and its decode, on 8, 2 and 1
    )
]


def lengths(queries: int, keys: int, batch: int = 1) -> Setting:
    setting = {"seq_len": keys, "min_seq_len": keys, "batch": batch}
    return setting if queries == keys else setting | {"seq_len_q": queries, "layout": "separate_q_k_v"}


def ragged(*members: tuple[int, int]) -> Setting:
    q_lens, kv_lens = zip(*members, strict=True)
    return lengths(max(q_lens), max(kv_lens), len(members)) | {"q_lens": q_lens, "kv_lens": kv_lens}


def dims(d: int, dv: int | None = None) -> Setting:
    return {"head_dim": d, "head_dim_v": None if dv == d else dv}


def heads(query_heads: int, kv_heads: int | None = None) -> Setting:
    return {"num_head": query_heads, "num_kv_heads": None if kv_heads == query_heads else kv_heads}


def ladders(claims: Claims, reach: Reach, draw: Random) -> dict[str, list[Any]]:
    """Each size's values, from the cheapest. A value that stands twice is drawn twice as often."""
    steps = {*_octaves(reach.keys, draw, extra=4)}
    steps.update(size for tile in claims.tiles for size in (tile - 1, tile, tile + 1, tile * 3 // 2) if size)
    steps.update(
        _declared(claims.query_lens, reach.queries, draw), _declared(claims.key_lens, reach.keys, draw)
    )
    batches = {*_octaves(reach.batch, draw, extra=1), *_declared(claims.batches, reach.batch, draw)}
    return {
        "queries": _within(claims.query_lens, sorted(steps), reach.queries),
        "keys": _within(claims.key_lens, sorted(steps), reach.keys),
        "batch": _within(claims.batches, sorted([1, 1, 1, 2, 2, 3, 4, *batches]), reach.batch),
        "heads": sorted(_head_pairs(claims, reach, draw), key=lambda pair: pair[0] + 3 * pair[1]),
        "dims": sorted(claims.head_dims or [*((d, d) for d in _HEAD_DIMS), *_unequal_dims(draw)], key=sum),
    }


def _unequal_dims(draw: Random) -> Iterator[tuple[int, int]]:
    """One is half the other, or less by a rotary part or by 8, or any size. d is mostly the larger."""
    yield from dict.fromkeys(shape["dims"] for shape in MODEL_HEADS if len(set(shape["dims"])) > 1)
    for _ in range(_UNEQUAL_DIMS):
        large = draw.choice([size for size in _HEAD_DIMS if 32 <= size <= 256 and not size % 16])
        small = draw.choice(
            (large // 2, large // 2, large - 64, large - 32, large - 8, draw.randrange(16, large, 8))
        )
        yield (large, max(small, 16)) if draw.random() < 0.7 else (max(small, 16), large)


def _octaves(most: int, draw: Random, *, extra: int) -> Iterator[int]:
    """In each octave: both sides of the power of two, whole tiles and their neighbours, and any size."""
    yield from range(1, _ALL_UP_TO)
    power = _ALL_UP_TO
    while power <= most:
        yield from (power - 1, power, power + 1, power * 3 // 2)
        for _ in range(extra):
            yield draw.randrange(power, 2 * power, power // 8)
            yield draw.randrange(power, 2 * power, max(power // 16, 16)) + draw.choice((-1, 1, 8, 16, 32, 64))
            yield from (draw.randrange(power, 2 * power) for _ in range(2))
        power *= 2


def _declared(spans: Sizes, most: int, draw: Random) -> Iterator[int]:
    """The ends of each range and some of its members, of which the usual values may have none."""
    for span in spans:
        if near := range(span.start or span.step, min(span.stop, max(most, 4 * span.start) + 1), span.step):
            yield from (near[0], near[-1])
            yield from (near[int(len(near) ** draw.random()) - 1] for _ in range(24))


def _within(spans: Sizes, values: list[int], most: int) -> list[int]:
    taken = [value for value in values if not spans or any(value in span for span in spans)] or values
    return [value for value in taken if value <= max(most + 1, 4 * taken[0])]


def _head_pairs(claims: Claims, reach: Reach, draw: Random) -> list[tuple[int, int]]:
    counts, kv_counts, groups = (
        set(_declared(spans, reach.heads, draw))
        for spans in (claims.heads, claims.kv_heads, claims.group_sizes)
    )
    pairs = [(count, count) for count in (*_PLAIN_HEADS, *_PLAIN_HEADS, *kv_counts)]
    pairs += [(kv * group, kv) for kv in (*_KV_HEADS, *kv_counts) for group in (*_GROUPS, *groups)]
    most = max(reach.heads, 2 * min(kv_counts, default=1) * min(groups, default=1))
    pairs = [pair for pair in pairs if pair[0] <= most]
    return pairs + [(count, kv) for count in counts for kv in range(1, count + 1) if count % kv == 0]
