"""Where each sequence's queries and keys lie in a user's tensors, for each layout."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmha_harness.errors import suggest
from fmha_harness.oracle.memory import bits
from fmha_harness.tensors.call import ArgumentError, read_tensor, require

AXES = {
    "bhsd": "[batch, heads, seq, dim]",
    "bshd": "[batch, seq, heads, dim]",
    "thd": "[tokens, heads, dim]",
    "paged": "[pages, page_size, heads, dim]",
}
PLACING = (
    "cu_seqlens_q",
    "cu_seqlens_kv",
    "block_table",
    "kv_lens",
    "max_seqlen_q",
    "max_seqlen_kv",
    "slot_mapping",
)


class SequenceRun(NamedTuple):
    """Neighbouring sequences of the same lengths."""

    sequences: slice
    queries: int
    keys: int
    """New ones included."""


class Sequences:
    def __init__(
        self, layout: str, q: Tensor, k: Tensor, given: dict[str, Any], *, has_dummies: bool
    ) -> None:
        if not isinstance(layout, str) or layout not in AXES:
            raise ArgumentError(f"layout={layout!r} is not known; {suggest(layout, AXES)}")
        self._given, self._appends, self._has_dummies = given, "k_new" in given, has_dummies
        if "block_table" in given:
            layout = "paged"
        elif "cu_seqlens_q" in given and layout == "bhsd":
            layout = "thd"
        self.layout = layout
        self.q_layout = layout if layout != "paged" else "thd" if "cu_seqlens_q" in given else "bshd"
        for name, tensor, form in (("q", q, self.q_layout), ("k", k, layout)):
            require(tensor.dim() == 4 - (form == "thd"), name, tensor, f"{AXES[form]} for layout={layout!r}")
        for name, form in (("cu_seqlens_q", self.q_layout), ("cu_seqlens_kv", layout)):
            if name in given and form != "thd":
                raise ArgumentError(f"{name} has no meaning for layout={layout!r}; packed tensors are 'thd'")
        self.heads, self.kv_heads = (t.shape[1 if layout == "bhsd" else -2] for t in (q, k))
        self.queries = self._lengths("cu_seqlens_q", q, self.q_layout)
        self._q_starts = [0, *accumulate(self.queries)]
        self.keys = self._key_lengths(k)
        self.real = len(self.keys)
        """How many sequences come before the dummies."""
        while has_dummies and self.real > 1 and not self.keys[self.real - 1]:
            self.real -= 1
        if "slot_mapping" in given:
            self._require_slots(k, q.shape[:-1].numel() // max(self.heads, 1))
        self.is_padded = "kv_lens" in given or layout == "thd"
        """Whether a tensor with an axis of rows or keys may be longer than the longest sequence."""
        for name, lengths in (("max_seqlen_q", self.queries), ("max_seqlen_kv", self.keys)):
            most, value = max(lengths, default=0), given.get(name, 1 << 62)
            is_whole = isinstance(value, int) or (
                hasattr(value, "__index__") and not getattr(value, "ndim", 0)
            )
            require(is_whole and value >= most, name, value, f"an int of at least {most}, the longest length")

    def runs(self) -> Iterator[SequenceRun]:
        first = 0
        for (queries, keys), members in groupby(zip(self.queries, self.keys[: self.real], strict=False)):
            last = first + len(list(members))
            yield SequenceRun(slice(first, last), queries, keys)
            first = last

    def rows(self, tensor: Tensor, run: SequenceRun) -> Tensor:
        """A run's part of a tensor that is laid out as q is, as [batch, heads, row, ...]."""
        if self.q_layout != "thd":
            return _heads_first(tensor[run.sequences], self.q_layout)
        tokens = tensor[self._q_starts[run.sequences.start] : self._q_starts[run.sequences.stop]]
        count = run.sequences.stop - run.sequences.start
        return torch.unflatten(tokens, 0, (count, run.queries)).transpose(1, 2)

    def cached(self, tensor: Tensor, run: SequenceRun, *, with_new: bool = False) -> Tensor:
        """A run's part of k or v, by default without the keys that the call appends."""
        length = run.keys - run.queries * (self._appends and not with_new)
        if self.layout == "paged":
            pages = self._table[run.sequences, : -(-length // tensor.shape[1])]
            tensor = bits(tensor)[pages].flatten(1, 2).view(tensor.dtype)
        elif self.layout == "thd":
            parts = [bits(tensor)[start : start + length] for start in self._k_starts[run.sequences]]
            tensor = torch.stack(parts).view(tensor.dtype)
        else:
            tensor = tensor[run.sequences]
        return _heads_first(tensor, self.layout)[:, :, :length]

    def new_slots(self, k: Tensor, run: SequenceRun) -> tuple[Tensor, Tensor]:
        """The page and the row of each new key. A padded cache has one page for each sequence."""
        keys = torch.arange(run.keys - run.queries, run.keys, device=k.device)
        sequences = torch.arange(run.sequences.start, run.sequences.stop, device=k.device)
        if self.layout == "paged":
            pages = self._table[run.sequences][:, keys // k.shape[1]]
            return pages.flatten(), (keys % k.shape[1]).repeat(len(sequences))
        return sequences.repeat_interleave(len(keys)), keys.repeat(len(sequences))

    def _require_slots(self, k: Tensor, rows: int) -> None:
        given, size = (
            self._integers("slot_mapping", 1).to(k.device),
            k.shape[2 if self.layout == "bhsd" else 1],
        )
        require(len(given) == rows, "slot_mapping", given, f"one slot for each of the {rows} rows of k_new")
        if any(run.queries > run.keys for run in self.runs()):
            raise ArgumentError(
                "with slot_mapping, kv_lens counts the new keys, but a sequence has fewer keys than queries; "
                "if it is a dummy, pass padded_batches=True"
            )
        places = (self.new_slots(k, run) for run in self.runs())
        wanted = torch.cat(
            [*(pages * size + within for pages, within in places), given.new_full((rows,), -1)]
        )
        for row in (given != wanted[:rows]).nonzero()[:1, 0].tolist():
            raise ArgumentError(
                f"slot_mapping[{row}] is {int(given[row])}, but by kv_lens, which counts the new keys, "
                f"it should be {int(wanted[row])}"
            )

    def _integers(self, name: str, dims: int) -> Tensor:
        if name not in self._given:
            raise ArgumentError(
                f"layout={self.layout!r} needs {name}"
                if self.layout in ("thd", "paged")
                else f"k_new needs {name}, which says where the new keys go"
            )
        value = self._given[name]
        is_list = isinstance(value, list | tuple) and all(isinstance(part, int) for part in value)
        tensor = torch.tensor(value, device="cpu") if is_list else read_tensor(name, value, None)
        is_right = tensor.dtype in (torch.int32, torch.int64) and tensor.dim() == dims
        require(is_right, name, value, f"a {dims}-D tensor of int32 or int64")
        return tensor

    def _lengths(self, name: str, tensor: Tensor, layout: str) -> list[int]:
        if layout != "thd":
            return [tensor.shape[2 if layout == "bhsd" else 1]] * len(tensor)
        starts = self._integers(name, 1).tolist()
        lengths = [end - start for start, end in pairwise(starts)]
        is_right = starts[:1] == [0] and min(lengths, default=0) >= 0
        is_right = is_right and (
            starts[-1] <= len(tensor) if self._has_dummies else starts[-1] == len(tensor)
        )
        require(is_right, name, starts, f"offsets that rise from 0 to the number of tokens, {len(tensor)}")
        return lengths

    def _key_lengths(self, k: Tensor) -> list[int]:
        batch = len(self.queries)
        if self.layout == "paged":
            self._table = self._integers("block_table", 2).to(k.device, torch.int64)
            require(k.shape[1], "k", k, f"{AXES['paged']}, with a page size above 0")
            room, source = [self._table.shape[1] * k.shape[1]] * len(self._table), "block_table"
        else:
            room = self._lengths("cu_seqlens_kv", k, self.layout)
            source = "cu_seqlens_kv" if self.layout == "thd" else "k"
            self._k_starts = [0, *accumulate(room)]
        if len(room) != batch:
            raise ArgumentError(f"{source} has a batch of {len(room)}, but q has one of {batch}")
        if not ("kv_lens" in self._given or self.layout == "paged" or self._appends):
            return room
        old = self._integers("kv_lens", 1).tolist()
        require(len(old) == batch and min(old, default=0) >= 0, "kv_lens", old, f"{batch} lengths from 0 up")
        is_before = self._appends and "slot_mapping" not in self._given
        keys = [length + new * is_before for length, new in zip(old, self.queries, strict=True)]
        for sequence, (length, most) in enumerate(zip(keys, room, strict=True)):
            if length > most:
                raise ArgumentError(
                    f"by kv_lens, sequence {sequence} has {length} keys, but {source} has room for {most}"
                )
        if self.layout == "paged":
            starts = torch.arange(self._table.shape[1], device=k.device) * k.shape[1]
            used = self._table[starts < starts.new_tensor(keys)[:, None]]
            if len(stray := used[(used < 0) | (used >= len(k))]):
                raise ArgumentError(f"block_table names page {int(stray[0])}, but k has {len(k)} pages")
        return keys


def _heads_first(tensor: Tensor, layout: str) -> Tensor:
    return tensor if layout == "bhsd" else tensor.transpose(1, 2)
