"""The ways in which a case can be made smaller: sizes to lower, and simpler cases to try."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fmha_harness.attention.features import FEATURES, switched_on
from fmha_harness.attention.parts import Setting as Changes
from fmha_harness.attention.parts import Size as Dimension
from fmha_harness.attention.parts import size_of
from fmha_harness.cases.args import Case, FmhaArgs, FmhcaArgs
from fmha_harness.cases.geometry import query_length, sequence_groups

__all__ = [
    "COUNTS",
    "LENGTHS",
    "REACHES",
    "WIDTHS",
    "Changes",
    "Dimension",
    "fewer_sequences",
    "simplifications",
    "with_lengths",
]

_SIZES = "seq_len min_seq_len head_dim batch num_head seq_len_q seq_len_kv q_lens kv_lens"
_TERMS = "precision epsilon force_cpu torch_device force_non_warp_specialization"
"""The terms of the check. Without its epsilon, say, a correct kernel would fail too."""
_NEVER_DROPPED = frozenset(f"{_SIZES} {_TERMS}".split())
_QUANTIZING = ("scale_", "range_")
"""A binary's 8-bit check holds only with the scales that were chosen for it."""
_MOST_MEMBERS = 8


def simplifications(case: Case) -> Iterator[Changes]:
    """Each drops one feature, or several that go together."""
    plain = case.precision in ("fp16", "fp16_fp32", "bf16", "fp32")
    dropped = {
        name: default
        for (name, default), value in zip(case.table.defaults.items(), case, strict=True)
        if value != default and name not in _NEVER_DROPPED and (plain or not name.startswith(_QUANTIZING))
    }
    if isinstance(case, FmhaArgs) and case.seq_len_q is not None:
        if case.seq_len <= 2 * case.seq_len_q:  # otherwise self-attention is far more work
            yield {"seq_len_q": None, "q_lens": None}
        if dropped.pop("layout", None) and case.layout == "paged_kv":
            yield {"layout": "separate_q_k_v", "tokens_per_block": None, "shared_prefix": None}
    elif "layout" in dropped:
        yield {"layout": dropped.pop("layout"), "tokens_per_block": None, "shared_prefix": None}
    if len(dropped) > 1:
        yield dropped
    yield from ({name: default} for name, default in dropped.items())
    for feature in switched_on(case) if isinstance(case, FmhaArgs) else ():
        yield from feature.simpler(case)


def fewer_sequences(case: Case) -> Iterator[Changes]:
    """A ragged batch as one of its members, or without one."""
    if isinstance(case, FmhcaArgs):
        return
    if not (case.q_lens or case.kv_lens):
        yield {"min_seq_len": case.seq_len}
        return
    members = _members(case)
    for member in sorted(set(members), key=sum)[:_MOST_MEMBERS]:
        yield _with_members(case, [member])
    for at in range(min(len(members), _MOST_MEMBERS)) if len(members) > 2 else ():
        yield _with_members(case, members[:at] + members[at + 1 :])


def _members(case: FmhaArgs) -> list[tuple[int, int]]:
    return [(group.queries, group.keys) for group in sequence_groups(case) for _ in range(group.sequences)]


def _with_members(case: FmhaArgs, members: list[tuple[int, int]]) -> Changes:
    q_lens, kv_lens = zip(*members, strict=True)
    queries, keys, ragged = max(q_lens), max(kv_lens), len(set(members)) > 1
    return {
        "batch": len(members),
        "seq_len": keys,
        "min_seq_len": keys,
        "seq_len_q": None if queries == keys else queries,
        "q_lens": q_lens if ragged else None,
        "kv_lens": kv_lens if ragged else None,
        "layout": "separate_q_k_v" if queries != keys and case.layout == "packed_qkv" else case.layout,
    }


def _queries(case: Case) -> int:
    return query_length(case.as_fmha())


def _keys(case: Case) -> int:
    return case.as_fmha().seq_len


def with_lengths(case: Case, cap: Callable[[int, int], tuple[int, int]]) -> Changes:
    """`cap` takes a sequence's queries and keys to new ones."""
    if isinstance(case, FmhaArgs) and (case.q_lens or case.kv_lens):
        return _with_members(case, [cap(*member) for member in _members(case)])
    queries, keys = cap(_queries(case), _keys(case))
    if isinstance(case, FmhcaArgs):
        return {"seq_len_q": queries, "seq_len_kv": keys, "min_seq_len": min(case.min_seq_len, queries)}
    return {
        "seq_len": keys,
        "min_seq_len": min(case.min_seq_len, keys),
        "seq_len_q": None if case.seq_len_q is None and queries == keys else queries,
    }


def _both(case: Case, most: int) -> Changes:
    """The longer side stays the longer one, since that is often the cause."""

    def cap(queries: int, keys: int) -> tuple[int, int]:
        shorter = max(most - 1, 1)
        return min(queries, shorter if queries < keys else most), min(
            keys, shorter if keys < queries else most
        )

    return with_lengths(case, cap)


def _is_cross(case: Case) -> bool:
    return case.seq_len_q is not None or bool(case.as_fmha().q_lens)


def _kv_heads(case: Case) -> int:
    return case.as_fmha().num_kv_heads or case.num_head


def _with_kv_heads(case: Case, count: int) -> Changes:
    grouped = {"num_kv_heads": count} if case.as_fmha().num_kv_heads else {}
    return {"num_head": count * (case.num_head // _kv_heads(case)), **grouped}


LENGTHS = (
    Dimension(lambda case: max(_queries(case), _keys(case)), _both),
    Dimension(
        lambda case: _queries(case) if _is_cross(case) else None,
        lambda case, most: with_lengths(case, lambda queries, keys: (min(queries, most), keys)),
    ),
    Dimension(
        lambda case: _keys(case) if _is_cross(case) else None,
        lambda case, most: with_lengths(case, lambda queries, keys: (queries, min(keys, most))),
    ),
)
REACHES = tuple(size for feature in FEATURES for size in feature.sizes)
COUNTS = (
    Dimension(
        lambda case: None if case.as_fmha().q_lens or case.as_fmha().kv_lens else case.batch,
        lambda _, value: {"batch": value},
    ),
    Dimension(_kv_heads, _with_kv_heads),
    Dimension(
        lambda case: case.num_head // _kv_heads(case),
        lambda case, size: {"num_head": size * _kv_heads(case)},
    ),
)
WIDTHS = (size_of("head_dim", least=8, aligned=True), size_of("head_dim_v", least=8, aligned=True))
