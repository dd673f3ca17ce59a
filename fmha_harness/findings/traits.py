"""The traits of a case on which a fault may depend, and how to take each away."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from fmha_harness.attention.claims import ASSUMPTIONS
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.run import FAR_PROBES, GUARDS
from fmha_harness.attention.parts import Setting
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import flops, sequence_groups
from fmha_harness.errors import CaseError
from fmha_harness.shrink.dimensions import with_lengths

POWERS = (16, 32, 64, 128, 256)
_NO_END = 2**31
_AFFORDABLE_FLOPS = 3e8
_ASSUMED = {"contiguous": "strided views", "top_left": "unequal numbers of queries and keys"}


class Kind(IntEnum):
    """In the order in which they are taken away: the first change least of what else a case could show."""

    UNDECLARED = 0
    """The kernel lacks a declaration."""
    VALUES = 1
    INPUT = 2
    """A kind of input that a kernel may not be meant for."""
    FEATURE = 3
    SIZE = 4


@dataclass(frozen=True)
class Trait:
    name: str
    """Traits that differ only in a number share it."""
    words: str
    kind: Kind
    change: Callable[[FmhaArgs], Setting] = field(compare=False)
    """What takes it away. It leaves a case without the trait as it is."""
    declaration: dict[str, Any] = field(default_factory=dict, compare=False)
    """The keywords of `@kernel` that would keep it from the kernel."""
    probes: tuple[str, ...] = ()

    def removed_from(self, case: FmhaArgs) -> FmhaArgs:
        with suppress(CaseError):
            return case._replace(**self.change(case))
        return case

    def is_in(self, case: FmhaArgs) -> bool:
        return self.removed_from(case) != case


def undeclared(names: Sequence[str]) -> Trait:
    declaration: dict[str, Any] = {}
    for keyword, value in map(ASSUMPTIONS.__getitem__, names):
        declaration[keyword] = declaration.get(keyword, ()) + value if keyword == "allows" else value
    return Trait(
        " ".join(sorted(names)),
        _ASSUMED.get(names[0], ""),
        Kind.UNDECLARED,
        lambda case: {"assume": tuple(dict.fromkeys((*case.assume, *names)))},
        declaration,
    )


def on_probes(names: Sequence[str]) -> Trait:
    def change(case: FmhaArgs) -> Setting:
        skipped = tuple(dict.fromkeys((*case.skipped_probes, *names)))
        return {"skipped_probes": skipped, "probe": "noise" if case.probe in names else case.probe}

    words = f"certain values (probe{'s' if len(names) > 1 else ''} {', '.join(names)})"
    return Trait("probes", words, Kind.VALUES, change, probes=tuple(names))


def far_offsets(probe: str) -> Trait:
    return Trait(
        "far offsets",
        f"offsets past 2^{FAR_PROBES[probe].bit_length() - 1} elements",
        Kind.SIZE,
        lambda case: {"probe": "noise"} if case.probe in FAR_PROBES else {},
    )


def with_feature(feature: Feature) -> Trait:
    off = feature.off | ({"shared_prefix": None} if "layout" in feature.off else {})
    words = "a scale other than the default" if feature.key == "scale" else feature.name
    return Trait(feature.name, words, Kind.FEATURE, lambda case: off if feature.is_on(case) else {})


def in_types(failing: Sequence[str], passing: Sequence[str]) -> Trait:
    return Trait(
        "type",
        " or ".join(name.replace("fp16_fp32", "fp16") for name in failing),
        Kind.INPUT,
        lambda case: {"precision": passing[0]} if case.precision in failing else {},
        {"precisions": tuple(passing)},
    )


def _lengths(change: Callable[[int, int], tuple[int, int]], case: FmhaArgs) -> Setting:
    pairs = [group[1:] for group in sequence_groups(case)]
    if all(change(*pair) == pair for pair in pairs):
        return {}
    q_lens, kv_lens = zip(*(g[1:] for g in sequence_groups(case) for _ in range(g.sequences)), strict=True)
    return with_lengths(case._replace(q_lens=q_lens, kv_lens=kv_lens), change)


def unequal_lengths(*, fewer: bool, more: bool) -> Trait:
    def change(case: FmhaArgs) -> Setting:
        """As long as the keys, where that costs little more."""
        most = int((_AFFORDABLE_FLOPS / flops(case._replace(**_ONE_BY_ONE))) ** 0.5) // 128 * 128

        def equal(queries: int, keys: int) -> tuple[int, int]:
            if not ((fewer and queries < keys) or (more and queries > keys)):
                return queries, keys
            length = max(queries, min(keys, max(most, 128)))
            return length, length

        return _lengths(equal, case)

    words = "unequal numbers of queries and keys" if fewer and more else None
    words = words or ("fewer queries than keys" if fewer else "more queries than keys")
    return Trait(words, words, Kind.INPUT, change, {"equal_lengths": True})


_ONE_BY_ONE = {"seq_len": 1, "min_seq_len": 1, "seq_len_q": None, "q_lens": None, "kv_lens": None}


def partial_tile(size: int, *, of_queries: bool, of_keys: bool) -> Trait:
    def whole(queries: int, keys: int) -> tuple[int, int]:
        if not ((of_queries and queries % size) or (of_keys and keys % size)):
            return queries, keys
        rows, columns = (-(-length // size) * size for length in (queries, keys))
        return (rows if of_queries or queries == keys else queries), (
            columns if of_keys or queries == keys else keys
        )

    what = "a length" if of_queries and of_keys else "a number of " + ("keys" if of_keys else "queries")
    declaration: dict[str, Any] = {"whole_tiles": size}
    if of_queries != of_keys:
        declaration = {"key_lens" if of_keys else "query_lens": range(0, _NO_END, size)}
    words = f"{what} that is no multiple of {size}"
    return Trait("partial tile", words, Kind.INPUT, partial(_lengths, whole), declaration)


def empty_sequence(length: int) -> Trait:
    def filled(queries: int, keys: int) -> tuple[int, int]:
        return (queries or keys or length, keys or queries or length)

    declaration = dict.fromkeys(("query_lens", "key_lens"), range(1, _NO_END))
    return Trait("empty", "an empty sequence", Kind.INPUT, partial(_lengths, filled), declaration)


def longer_than(most: int, *, of_queries: bool, of_keys: bool) -> Trait:
    def capped(queries: int, keys: int) -> tuple[int, int]:
        is_square = queries == keys
        return (
            min(queries, most) if of_queries or is_square else queries,
            min(keys, most) if of_keys or is_square else keys,
        )

    what = "queries or keys" if of_queries and of_keys else "keys" if of_keys else "queries"
    return Trait("long", f"more than {most:,} {what}", Kind.SIZE, partial(_lengths, capped))


def shorter_than(least: int) -> Trait:
    def raised(queries: int, keys: int) -> tuple[int, int]:
        return (max(keys, least) if queries == keys else queries), max(keys, least)

    declaration = {"key_lens": range(least, _NO_END)}
    return Trait("short", f"fewer than {least} keys", Kind.SIZE, partial(_lengths, raised), declaration)


def more_than(most: int, size: str) -> Trait:
    """`size` is `sequences`, `KV heads` or `query heads for each KV head`."""

    def change(case: FmhaArgs) -> Setting:
        kv_heads = case.num_kv_heads or case.num_head
        group = case.num_head // kv_heads
        if size == "sequences":
            lengths = {
                name: getattr(case, name) and getattr(case, name)[:most] for name in ("q_lens", "kv_lens")
            }
            return {"batch": most, **lengths} if case.batch > most else {}
        if size == "KV heads":
            return (
                {"num_head": most * group, "num_kv_heads": case.num_kv_heads and most}
                if kv_heads > most
                else {}
            )
        return {"num_head": kv_heads * most} if group > most else {}

    words = f"more than {most} {size}" if most > 1 else f"several {size}"
    return Trait(size, words, Kind.SIZE, change)


def head_sizes(words: str, change: Callable[[int], int], kind: Kind, taken: Sequence[int]) -> Trait:
    def changed(case: FmhaArgs) -> Setting:
        return {"head_dim": change(case.head_dim), "head_dim_v": case.head_dim_v and change(case.head_dim_v)}

    return Trait(
        "odd head size" if kind is Kind.INPUT else "head size",
        words,
        kind,
        changed,
        {"head_dims": tuple(taken)},
    )


def _is_grouped(case: FmhaArgs) -> bool:
    return (case.num_kv_heads or case.num_head) != case.num_head


ODD_HEAD_SIZE = head_sizes(
    "a head size that is no power of two",
    lambda size: max(1 << (size - 1).bit_length(), POWERS[0]),
    Kind.INPUT,
    POWERS,
)
GROUPED = Trait(
    "grouped heads",
    "grouped heads",
    Kind.INPUT,
    lambda case: {"num_kv_heads": None} if _is_grouped(case) else {},
    {"group_sizes": 1},
)
UNEQUAL_DIMS = Trait(
    "head size of V",
    "a V of another head size",
    Kind.INPUT,
    lambda case: {"head_dim_v": None} if case.head_dim_v not in (None, case.head_dim) else {},
    {"equal_head_dims": True},
)
GUARDED = Trait(
    GUARDS,
    "",
    Kind.VALUES,
    lambda case: {"skipped_probes": tuple(dict.fromkeys((*case.skipped_probes, GUARDS)))},
)
QUANTIZED = Trait("quantized cache", "a quantized cache", Kind.FEATURE, lambda case: {"kv_precision": None})
RAGGED = Trait(
    "ragged",
    "sequences of different lengths",
    Kind.FEATURE,
    lambda case: (
        {"q_lens": None, "kv_lens": None, "min_seq_len": case.seq_len}
        if len(sequence_groups(case)) > 1
        else {}
    ),
)
NOT_CAUSAL = Trait("not causal", "no causal mask", Kind.FEATURE, lambda case: {"causal": True})
ONE_QUERY = Trait(
    "one query",
    "a single query",
    Kind.SIZE,
    partial(_lengths, lambda queries, keys: (max(min(keys, 33), 2) if queries == 1 else queries, keys)),
)
CONFIGURED = Trait("autotune", "one autotune configuration", Kind.FEATURE, lambda case: {"autotune": ()})
