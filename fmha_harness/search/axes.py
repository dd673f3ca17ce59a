"""The values that hurt. An axis is a list of settings of a case's fields; its first is the plain one."""

from __future__ import annotations

from typing import Any

from fmha_harness.contract.claims import Claims

Setting = dict[str, Any]
Axes = dict[str, list[Setting]]

_MOST_DECLARED = {False: 8, True: 24}


def lengths(queries: int, keys: int, batch: int = 1) -> Setting:
    setting = {"seq_len": keys, "min_seq_len": keys, "batch": batch}
    return setting if queries == keys else setting | {"seq_len_q": queries, "layout": "separate_q_k_v"}


def ragged(*members: tuple[int, int]) -> Setting:
    q_lens, kv_lens = zip(*members, strict=True)
    return lengths(max(q_lens), max(kv_lens), len(members)) | {"q_lens": q_lens, "kv_lens": kv_lens}


def dims(d: int, dv: int | None = None) -> Setting:
    return {"head_dim": d, "head_dim_v": None if dv == d else dv}


def heads(query_heads: int, kv_heads: int | None = None) -> Setting:
    return {"num_head": query_heads, "num_kv_heads": kv_heads}


def each(field: str, *values: object) -> list[Setting]:
    return [{field: value} for value in values]


HARD_LENGTHS = (lengths(3, 4099), lengths(70, 33, 2))
"""Each feature also meets these alone."""


def _precisions(claims: Claims) -> list[Setting]:
    """Each precision, each format of the cache, and each quantizer once."""
    settings = each("precision", *claims.precisions)
    half = [precision for precision in claims.precisions if "16" in precision]
    if half:
        caches = enumerate(claims.kv_precisions)
        settings += [{"precision": half[i % len(half)], "kv_precision": cache} for i, cache in caches]
    for quantizer in claims.quantizers:
        precision = "hif8" if quantizer.startswith("hif8") else "e4m3"
        if quantizer != "current" and precision in claims.precisions:
            settings.append({"precision": precision, "quantizer": quantizer})
    return settings


def _lengths(wide: bool, tiles: tuple[int, ...]) -> list[Setting]:
    # Queries, keys and batch.
    shapes = [(96, 96, 2), (1, 1, 3), (7, 7, 3), (63, 63, 1), (64, 64, 2), (65, 65, 1), (129, 129, 1)]
    shapes += [
        (1, 257, 2),
        (3, 2100, 1),
        (17, 1100, 1),
        (33, 127, 2),
        (128, 256, 1),
        (130, 17, 1),
        (70, 1, 2),
    ]
    batches = [((0, 0), (1, 1), (129, 129), (0, 5), (5, 0)), ((4, 300), (4, 0), (4, 33))]
    if wide:
        shapes += [(s, s, 1) for s in (2, 15, 17, 31, 33, 48, 127, 128, 192, 255, 257, 384)]
        shapes += [(2, 64, 5), (8, 513, 1), (1, 8193, 1), (16, 2048, 1), (257, 130, 1), (5, 0, 2), (9, 9, 33)]
        batches += [((1, 1), (129, 129), (1, 1000)), ((76, 1), (34, 1), (0, 0), (146, 1)), ((3, 0), (2, 0))]
    for tile in tiles:
        shapes += [(s, s, 1) for s in (tile - 1, tile + 1, tile * 3 // 2) if s]
    return [lengths(*shape) for shape in dict.fromkeys(shapes)] + [ragged(*batch) for batch in batches]


def _head_dims(wide: bool, declared: tuple[tuple[int, int], ...]) -> list[Setting]:
    if declared:
        last, most = len(declared) - 1, min(len(declared), _MOST_DECLARED[wide])
        return [dims(*declared[last * i // max(most - 1, 1)]) for i in range(most)]
    sizes = [dims(64), dims(16), dims(40), dims(72), dims(128), dims(256), dims(192, 128)]
    more = [dims(d) for d in (8, 20, 32, 80, 96, 160)] + [dims(64, 96), dims(576, 512)]
    return sizes + more * wide


def _locality(wide: bool, tiles: tuple[int, ...]) -> list[Setting]:
    windows: list[tuple[int | None, int | None]] = [(0, 0), (2, None), (None, 5), (17, 40), (63, 0), (64, 0)]
    windows += [(129, 0), (700, 100)]
    chunks = [16, 48]
    if wide:
        windows += [(1, 1), (31, 0), (65, 65), (127, 0), (128, 0), (255, 0), (511, 0), (4095, 0)]
        chunks += [1, 128]
    windows += [(size, 0) for tile in tiles for size in (tile - 1, tile)]
    return [{}, *each("window", *dict.fromkeys(windows)), *each("chunk_size", *chunks)]


def axes(claims: Claims, *, wide: bool) -> Axes:
    """`wide` adds more values to each."""
    pages = claims.page_sizes or (16, 1, 64, *(48, 256) * wide)
    paged = [{"layout": "paged_kv", "tokens_per_block": size} for size in pages]
    return {
        "precision": _precisions(claims),
        "lengths": _lengths(wide, claims.tiles),
        "head size": _head_dims(wide, claims.head_dims),
        "heads": [
            heads(2),
            heads(1),
            heads(4, 2),
            heads(6, 2),
            heads(3, 1),
            *[heads(6, 3), heads(8, 1)] * wide,
        ],
        "causal": each("causal", False, True),
        "locality": _locality(wide, claims.tiles),
        # Twice without, so that other features are mostly seen on their own keys.
        "mask": each("mask_pattern", None, None, "random", "empty_rows", "blocks", *["prefix"] * wide),
        "scale": each("scale_bmm1", None, 1.0, 0.03, *(0.3, 2.5) * wide),
        "softcap": each("softcap", None, None, 1.0, 30.0),
        "alibi": each("alibi_non_causal", False, False, True),
        "sinks": each("sinks", False, False, True),
        "lse": each("save_softmax", False, True),
        "paging": paged if claims.layouts == ("paged",) else [{}, *paged],
    }
