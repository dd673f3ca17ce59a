"""Cases beside a failing one. On a small case, different mistakes give the same numbers: at d = 8 a fixed
scale of 1/8 is the right one applied twice, and a window of 1, doubled, is one too wide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from fmha_harness.attention.feature import Role
from fmha_harness.attention.features import OWNERS, switched_on
from fmha_harness.attention.parts import Fields, Setting
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length, sequence_groups
from fmha_harness.oracle.problem import Problem

Varied = str | Callable[[Fields], Iterable[Setting]]
"""As a feature's mistake gives it."""

_LONGEST_SQUARE = 512
_ROOM = 21
"""Among so many more keys, two wrong formulas no longer agree by chance."""


class VariedAspect(Enum):
    LENGTH = auto()
    FEATURE_OFF = auto()
    OTHER = auto()


class Variation(NamedTuple):
    name: str
    words: str
    offers: Sequence[Setting]
    """The first that the kernel takes is tried."""
    change: VariedAspect = VariedAspect.OTHER


def variations(problem: Problem, varied: Iterable[Varied] = ()) -> list[Variation]:
    """The first are those that `varied` asks for, since a large case can afford only a few."""
    case, asked = problem.case, list(dict.fromkeys(varied))
    own = [
        Variation("own", "another setting", _with_room(case, settings(case)))
        for settings in asked
        if callable(settings)
    ]
    usual = [*_lengths(case), *_sizes(problem), *_features(problem)]
    return [usual[0], *own, *sorted(usual[1:], key=lambda variation: variation.name not in asked)]


def longer(case: FmhaArgs, queries: int, keys: int) -> Setting:
    """Self-attention stays self-attention, and the longer side stays the longer one."""
    if case.seq_len_q is None or query_length(case) == case.seq_len > 1:
        queries = keys
    elif query_length(case) > case.seq_len:
        queries = 2 * keys
    return {
        "seq_len": case.seq_len + keys,
        "min_seq_len": case.min_seq_len + keys,
        "seq_len_q": None if case.seq_len_q is None else case.seq_len_q + queries,
        "q_lens": case.q_lens and tuple(length + queries for length in case.q_lens),
        "kv_lens": case.kv_lens and tuple(length + keys for length in case.kv_lens),
    }


def _step(case: FmhaArgs, least: int) -> int:
    """A case of whole tiles keeps them, since the kernel or its fault may need them."""
    return least + -least % 64 * (case.seq_len > 0 and case.seq_len % 64 == 0)


def _with_room(case: FmhaArgs, settings: Iterable[Setting]) -> list[Setting]:
    room = longer(case, 0, _step(case, _ROOM)) if case.seq_len < 2 * _ROOM else {}
    return [room | setting for setting in settings]


def _lengths(case: FmhaArgs) -> Iterator[Variation]:
    def by(queries: int, keys: int, name: str = "") -> Variation:
        keys = _step(case, keys)
        offers = [longer(case, queries and _step(case, queries), keys), longer(case, 0, keys)]
        words = f"{keys} more key{'s' * (keys > 1)}"
        words += (
            " and more queries"
            if query_length(case) != (offers[0]["seq_len_q"] or offers[0]["seq_len"])
            else ""
        )
        return Variation(name, words, offers, VariedAspect.LENGTH)

    yield from (by(0, 3), by(18, 18, "length"), by(300, 300, "length"), by(0, 1), by(2, 6), by(0, 128))
    if case.seq_len <= _LONGEST_SQUARE:
        queries, keys = query_length(case), case.seq_len + _step(case, _ROOM)
        sides = {"seq_len": keys, "min_seq_len": keys, "q_lens": None, "kv_lens": None}
        if queries != case.seq_len:
            yield Variation("", "as many queries as keys", [sides | {"seq_len_q": None}])
        if queries >= case.seq_len:
            layout = "separate_q_k_v" if case.layout == "packed_qkv" else case.layout
            cached = sides | {"seq_len_q": min(max(queries, 2), keys - 3), "layout": layout}
            yield Variation("", "fewer queries than keys", [cached])


def _sizes(problem: Problem) -> Iterator[Variation]:
    case, kv_heads, group = problem.case, problem.kv_heads, problem.heads // problem.kv_heads
    counts = [(kv_heads + 2, group + 1), (kv_heads + 2, group), (kv_heads, 2 * group), (2 * kv_heads, group)]
    heads = [
        {"num_head": count * size, "num_kv_heads": count if size > 1 else None} for count, size in counts
    ]
    yield Variation("heads", "more heads", _with_room(case, heads))

    members = [(g.queries, g.keys) for g in sequence_groups(case) for _ in range(g.sequences)]
    larger: Setting = {"batch": case.batch + 2}
    if len(set(members)) > 1:
        q_lens, kv_lens = zip(*members, *members[1::-1], strict=True)
        larger |= {"q_lens": q_lens, "kv_lens": kv_lens}
    else:
        larger |= {name: lengths and (*lengths, *lengths[:1] * 2) for name, lengths in _listed(case)}
    yield Variation("batch", "more sequences", [larger])

    sizes = (problem.d + 24, 64, 128, 32, 256)
    widths = [{"head_dim": d} for d in sizes if d not in (problem.d, case.head_dim_v)]
    yield Variation("head_size", "another head size", _with_room(case, widths))
    yield Variation("scale", "another scale", _with_room(case, [{"scale_bmm1": problem.scale * 1.7}]))


def _listed(case: FmhaArgs) -> list[tuple[str, tuple[int, ...] | None]]:
    return [("q_lens", case.q_lens), ("kv_lens", case.kv_lens)]


def _features(problem: Problem) -> Iterator[Variation]:
    case = problem.case
    for feature in switched_on(case):
        if feature.role is Role.ATTENTION and feature not in (OWNERS["precision"], OWNERS["scale_bmm1"]):
            others = [
                feature.off | setting
                for setting in feature.choices(problem.claims, False)
                if any(getattr(case, name) != value for name, value in setting.items())
            ]
            middle = len(others) // 3  # the first are extremes, at which mistakes look alike
            offers = _with_room(case, others[middle:] + others[:middle])
            yield Variation("", f"another setting of {feature.name}", offers)
            yield Variation("", f"no {feature.name}", [feature.off], VariedAspect.FEATURE_OFF)
