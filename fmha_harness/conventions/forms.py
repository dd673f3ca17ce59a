"""The ways in which real kernels lay out Q, K and V."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fmha_harness.conventions.axes import described, to_theirs

_IN_BLOCKS = "unflatten(3, (-1, 16 // k.element_size())).permute(0, 2, 3, 1, 4)"
"""vLLM's first cache keeps 16 bytes of a key together."""


@dataclass(frozen=True)
class InputLayout:
    q: str
    k: str
    v: str
    paged: bool = False
    k_in_blocks: bool = False
    padded: bool = False
    """K and V have more room than `kv_lens` says is in use."""
    grouped: bool = False
    """Q's heads are two axes: the KV heads, and the heads of each one's group."""
    appends: bool = False
    """Every call brings new keys and values."""
    by_slot: bool = False
    """And their slots."""

    @property
    def takes_lengths(self) -> bool:
        return self.packed or self.paged or self.padded

    @property
    def packed(self) -> bool:
        return "t" in self.q

    @property
    def q_order(self) -> str:
        """How the contract gives Q to the wrapper."""
        if self.packed:
            return "thd"
        return "bshd" if self.paged or self.k.replace(" ", "") in ("bshd", "shd") else "bhsd"

    @property
    def k_order(self) -> str:
        return "bshd" if self.paged else self.q_order

    @property
    def layout(self) -> str:
        return "paged" if self.paged else self.q_order

    @property
    def parameters(self) -> tuple[str, ...]:
        """Those of the contract that come with its layout."""
        of_queries = ("cu_seqlens_q",) if self.packed else ()
        of_keys = ("block_table", "kv_lens") if self.paged else ("cu_seqlens_kv",) if self.packed else ()
        new = ("k_new", "v_new", *(["slot_mapping"] if self.by_slot else [])) if self.appends else ()
        return (*of_queries, *of_keys, *(("kv_lens",) if self.padded else ()), *new)

    def new_rows(self, name: str) -> list[str]:
        """Code for `k_new` or `v_new`: laid out as Q is, and with one axis of tokens."""
        flat = name if self.packed else to_theirs(name, self.q_order, "bs h d", copy=True)
        return [to_theirs(name, self.q_order, self.q, copy=True), flat]

    @property
    def fixed(self) -> dict[str, Any]:
        """The limits, as keywords of `@kernel`, that follow from axes which it lacks."""
        lacking = {
            "batches": not self.packed and "b" not in self.q,
            "heads": "h" not in self.q,
            "kv_heads": "h" not in self.k,
            "query_lens": not self.packed and "s" not in self.q,
            "page_sizes": self.paged and "s" not in self.k,
        }
        return {name: (1,) for name, is_lacking in lacking.items() if is_lacking}

    def in_memory(self, count: int, joint: int | None) -> dict[str, Any]:
        """The keywords of `@kernel` under which the oracle's pool is the very tensor that it takes."""
        order = {"b s h d": "nhd", "b h s d": "hnd"}.get(self.k) if self.paged and self.k == self.v else None
        if order and count == 2 and joint in (0, 1):
            return {"cache": order, "fused_cache": joint}
        return {"cache": order} if order == "hnd" and count == 3 else {}

    def tensors(self, count: int, joint: int | None, *, copy: bool) -> list[str]:
        """Code for its `count` tensors. Fewer than three are stacked at the axis `joint`, or else joined."""
        q = to_theirs("q", self.q_order, self.q, copy=copy)
        if self.grouped:
            q += f".unflatten({self.q.split().index('h')}, (kv_heads, heads // kv_heads))"
        k, v = (
            to_theirs(n, self.k_order, p, copy=copy and count == 3) for n, p in (("k", self.k), ("v", self.v))
        )
        if self.k_in_blocks:
            k = f"k.{_IN_BLOCKS}{'.contiguous()' * copy}"
        if count == 3:
            return [q, k, v]
        if not copy and self.in_memory(count, joint):
            return [
                q,
                "halves"
                + (".transpose(2, 3)" if self.k != "b s h d" else "")
                + (".transpose(0, 1)" if joint == 1 else ""),
            ]
        parts = ", ".join([q, k, v][count - 1 :])
        fused = f"torch.cat(({parts}), -1)" if joint is None else f"torch.stack(({parts}), {joint})"
        return [q, fused][2 - count :]

    def describe(self) -> str:
        q, k, v = described(self.q), described(self.k, paged=self.paged), described(self.v, paged=self.paged)
        q = q.replace("heads", "kv_heads, group") if self.grouped else q
        if self.k_in_blocks:
            k = "[pages, heads, dim / x, page_size, x]"
        if k != v:
            return f"Q is {q}, K is {k} and V is {v}"
        return f"Q, K and V are {q}" if q == k else f"Q is {q}, and K and V are {k}"


def _alike(*patterns: str) -> list[InputLayout]:
    return [InputLayout(pattern, pattern, pattern) for pattern in patterns]


DENSE = [
    *_alike("b h s d", "b s h d", "s b h d", "bh s d", "b s hd"),
    *(InputLayout(pattern, pattern, pattern, grouped=True) for pattern in ("b s h d", "b h s d")),
    *_alike("s b hd", "s bh d", "h b s d", "b h d s"),
    InputLayout("b h s d", "b h d s", "b h s d"),
    InputLayout("b s h d", "b h s d", "b h s d"),
    InputLayout("b h s d", "b s h d", "b s h d"),
    InputLayout("b h d s", "b h d s", "b h s d"),
    InputLayout("b h d", "b h s d", "b h s d"),
    InputLayout("b h d", "b s h d", "b s h d"),
    *_alike("s h d", "h s d", "s d"),
    InputLayout("h d", "s h d", "s h d"),
    InputLayout("h d", "h s d", "h s d"),
]
PACKED = _alike("t h d", "h t d", "t hd")
_QUERIES = ("t h d", "b s h d", "b h d", "b h s d")
PAGED = [
    *(
        InputLayout(q, cache, cache, True)
        for cache in ("b s h d", "b h s d", "h b s d", "b h d")
        for q in _QUERIES
    ),
    *(
        InputLayout(q, "b h s d", "b h d s", True, blocks)
        for blocks in (True, False)
        for q in ("b h d", "t h d")
    ),
]
