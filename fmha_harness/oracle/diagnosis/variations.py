"""Other cases on which to try a formula. On a small case, different mistakes can give the same numbers:
at d = 8 a fixed scale of 1/8 is the right one applied twice, and a window of 1, doubled, is one too wide.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from fmha_harness.attention.parts import Fields, Setting
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import query_length

_BEYOND_A_TILE = 300


class Variation(NamedTuple):
    offers: Callable[[FmhaArgs], Iterator[FmhaArgs]]
    """The first that the kernel takes is tried."""
    may_pass: bool = False
    """Whether a pass leaves the formula standing, since a fault may keep to some lengths."""


def longer(case: FmhaArgs, queries: int, keys: int) -> FmhaArgs:
    """Self-attention stays self-attention, and the longer side stays the longer one."""
    if case.seq_len_q is None or query_length(case) == case.seq_len:
        queries = keys
    elif query_length(case) > case.seq_len:
        queries = 2 * keys
    return case._replace(
        seq_len=case.seq_len + keys,
        min_seq_len=case.min_seq_len + keys,
        seq_len_q=None if case.seq_len_q is None else case.seq_len_q + queries,
        q_lens=case.q_lens and tuple(length + queries for length in case.q_lens),
        kv_lens=case.kv_lens and tuple(length + keys for length in case.kv_lens),
    )


def has_whole_tiles(case: FmhaArgs) -> bool:
    """If so, the kernel may need them."""
    return case.seq_len > 0 and case.seq_len % 64 == 0


def _longer_by(case: FmhaArgs, least: int) -> FmhaArgs:
    more = least + -least % 64 * has_whole_tiles(case)
    return longer(case, more, more)


def _lengths(case: FmhaArgs) -> Iterator[FmhaArgs]:
    yield (long := _longer_by(case, _BEYOND_A_TILE))
    yield long._replace(batch=1, num_head=1, num_kv_heads=None, q_lens=None, kv_lens=None)  # is cheaper


def _head_sizes(case: FmhaArgs) -> Iterator[FmhaArgs]:
    others = (d for d in (64, 128, 32, 256) if d not in (case.head_dim, case.head_dim_v))
    return (case._replace(head_dim=d) for d in others)


def _scales(case: FmhaArgs) -> Iterator[FmhaArgs]:
    yield case._replace(scale_bmm1=(case.scale_bmm1 or case.head_dim**-0.5) * 1.7)


def _heads(case: FmhaArgs) -> Iterator[FmhaArgs]:
    kv_heads = case.num_kv_heads or case.num_head
    group = case.num_head // kv_heads
    if group > 1:
        yield case._replace(num_head=(kv_heads + 1) * group * 2, num_kv_heads=kv_heads + 1)
    yield case._replace(num_head=(kv_heads + 1) * group, num_kv_heads=case.num_kv_heads and kv_heads + 1)


def _batches(case: FmhaArgs) -> Iterator[FmhaArgs]:
    q_lens, kv_lens = (lengths and (*lengths, lengths[-1]) for lengths in (case.q_lens, case.kv_lens))
    yield case._replace(batch=case.batch + 1, q_lens=q_lens, kv_lens=kv_lens)


LENGTH = Variation(_lengths, may_pass=True)
HEADS, BATCH = Variation(_heads), Variation(_batches)
_NAMED = {
    "length": LENGTH,
    "head_size": Variation(_head_sizes),
    "scale": Variation(_scales),
    "heads": HEADS,
    "batch": BATCH,
}


def variation(varied: str | Callable[[Fields], Iterable[Setting]]) -> Variation:
    """As a feature's mistake gives it."""
    if isinstance(varied, str):
        return _NAMED[varied]
    return Variation(lambda case: (_longer_by(case, 48)._replace(**setting) for setting in varied(case)))
