"""K and V of one call with their scales, in a cache or not, and the check of what an append wrote there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fmha_harness.attention.cache_format import Stored
from fmha_harness.attention.views import Cache
from fmha_harness.oracle.inputs import Batch
from fmha_harness.oracle.layouts import pack, stored
from fmha_harness.oracle.memory import POISON_BITS, Guarded, bits
from fmha_harness.oracle.padding import finite_padding
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.quantize import scale_block, width_of_v
from fmha_harness.oracle.writes import Write

Allocate = Callable[..., Guarded]
"""From a name, a shape and a type, and `skipped` as in `Guarded`."""


class KeysAndValues:
    def __init__(
        self, problem: Problem, batches: Sequence[Batch], real: int, cache: Cache | None, allocate: Allocate
    ) -> None:
        """All but the first `real` batches are dummies."""
        self._problem, self._batches, self._real = problem, batches, batches[:real]
        self._cache, self._allocate = cache, allocate
        self.guarded: dict[str, Guarded] = {}
        self.arguments: dict[str, Tensor | float | int | None] = {}
        self.writes: list[Write] = []
        self._is_new: Tensor | None = None
        """For each key of each sequence in turn, whether the kernel appends it."""
        if "k_new" in batches[0].arguments:
            groups = (batch.group for batch in batches)
            self._is_new = torch.cat([(torch.arange(k) >= k - q).repeat(n) for n, q, k in groups])
        is_shared = problem.claims.declares("shared_kv")
        for name in "k" if is_shared else "kv":
            self._give(name)
        if is_shared:
            self._share()
        if batches[0].scales:
            self.arguments["scale_block"] = scale_block(problem)
            self._give_scale("q")

    def new_slots(self, rows: int) -> Tensor:
        """-1 for all of `rows` but the real ones."""
        assert self._cache
        slots = self._cache.slots[self._is_new] + self._cache.skipped * self._cache.size
        return torch.cat([slots, slots.new_full((rows - len(slots),), -1)])

    def check_writes(self) -> None:
        for write in self.writes:
            data, block_scales, scale = (
                self._read(write.name + part, write) for part in ("", "_block_scales", "_scale")
            )
            assert data is not None
            write.check(Stored(data, block_scales), scale if write.scale is None else None)

    def _give(self, name: str) -> None:
        which, problem = "qkv".index(name), self._problem
        parts: dict[str, Sequence[Tensor | None]] = {
            name: [batch.fed[which] for batch in self._batches],
            f"{name}_block_scales": [batch.block_scales[which] for batch in self._batches],
        }
        if problem.kv_scales == "token":
            parts[f"{name}_scale"] = [torch.as_tensor(batch.scales[which]) for batch in self._batches]
        elif self._batches[0].scales:
            self._give_scale(name)
        padding = finite_padding(problem, self._real, name)
        for part, tensors in parts.items():
            if given := [tensor for tensor in tensors if tensor is not None]:
                self.arguments[part] = self._place(part, given, padding.get(part)).view
        if self._is_new is not None:
            self.writes.append(self._write(name))

    def _give_scale(self, name: str) -> None:
        scales, kind = [batch.scales["qkv".index(name)] for batch in self._batches], self._problem.kv_scales
        if not (tensors := [scale for scale in scales if isinstance(scale, Tensor)]):
            self.arguments[f"{name}_scale"] = scales[0] if kind or name == "q" else None
            return
        whole = torch.cat(tensors)
        whole = {"head": whole[0].flatten(), "batch_head": whole.flatten(1)}.get(kind or "", whole)
        self.guarded[f"{name}_scale"] = guarded = self._allocate(f"{name}_scale", whole.shape, whole.dtype)
        guarded.fill(whole)
        self.arguments[f"{name}_scale"] = guarded.view

    def _share(self) -> None:
        for part in ("", "_block_scales"):
            if isinstance(of_k := self.arguments.get(f"k{part}"), Tensor):
                self.arguments[f"v{part}"] = of_k[..., : width_of_v(self._problem, of_k)]
        self.arguments["v_scale"] = self.arguments.get("k_scale")

    def _place(self, name: str, tensors: Sequence[Tensor], padding: Tensor | None) -> Guarded:
        """Of [batch, heads, key, n]. A token's one scale has no last axis."""
        cache, dtype, writable = self._cache, tensors[0].dtype, None
        if cache:
            tokens, elsewhere = bits(pack(tensors, "thd")), POISON_BITS if padding is None else padding
            if self._is_new is not None:
                tokens, is_new = tokens.clone(), self._is_new.to(tokens.device)
                tokens[is_new] = elsewhere
                writable = stored(is_new[:, None, None].expand(tokens.shape), cache, elsewhere=0)
                writable = self._as_given(name, writable)
            values = self._as_given(name, stored(tokens, cache, elsewhere=elsewhere)).view(dtype)
            guarded = self._allocate_pool(name, values, cache)
            guarded.pad_with(padding)
        else:
            values = pack(tensors, self._problem.layout)
            values = values[..., 0] if name.endswith("_scale") else values
            guarded = self._allocate(name, values.shape, dtype)
        guarded.fill(values, writable)
        self.guarded[name] = guarded
        return guarded

    def _as_given(self, name: str, pool: Tensor) -> Tensor:
        assert self._cache
        format = self._problem.cache_format
        pool = format.in_stored_order(name, pool) if format else pool
        pool = pool.transpose(1, 2) if self._cache.layout == "bhsd" else pool
        return pool[..., 0] if name.endswith("_scale") else pool

    def _read(self, name: str, write: Write) -> Tensor | None:
        """[token, heads, n], at the slots of a write."""
        assert self._cache
        if name not in self.guarded or (name.endswith("_scale") and write.scale is not None):
            return None
        contents, format = self.guarded[name].contents(), self._problem.cache_format
        pool = bits(contents[..., None] if name.endswith("_scale") else contents).to(write.wanted.device)
        pool = pool.transpose(1, 2) if self._cache.layout == "bhsd" else pool
        pool = format.in_plain_order(name, pool) if format else pool
        return pool[write.pages, write.rows].view(contents.dtype)

    def _write(self, name: str) -> Write:
        problem, which, wanted, scales = self._problem, "qkv".index(name), [], []
        assert self._cache
        format = problem.cache_format if self._real[0].new else None
        for batch in self._real:
            wanted.append(rows := batch.new_keys(problem) if name == "k" else batch.new_rows()[1])
            if format and problem.kv_scales != "token":
                scale = torch.as_tensor(batch.scales[which], dtype=torch.float32, device=rows.device)
                scales.append(scale.expand(*rows.shape[:3], 1))
        slots, size = self._cache.slots[self._is_new].to(wanted[0].device), self._cache.size
        fixed = pack(scales, "thd") if scales else None if format else 1.0
        return Write(name, pack(wanted, "thd"), slots // size, slots % size, problem.format, format, fixed)

    def _allocate_pool(self, name: str, values: Tensor, cache: Cache) -> Guarded:
        """Where a page has its heads first, so have its scales, but for one to a token."""
        if cache.heads_first is None or values.dim() < 4:
            return self._allocate(name, values.shape, values.dtype, cache.skipped)
        fused = cache.fused_axis if name in ("k", "v") else None
        if name == "v" and fused is not None:
            return self.guarded["k"].twin(name)
        pages, size, heads, dim = values.shape
        page = size * heads * dim
        within = (dim, size * dim, 1) if cache.heads_first else (heads * dim, dim, 1)
        step, twin_at = {None: (page, 0), 0: (page, (pages + cache.skipped) * page), 1: (2 * page, page)}[
            fused
        ]
        device, strides = self._problem.device, (step, *within)
        return Guarded(
            name, values.shape, values.dtype, device, strides, skipped=cache.skipped, twin_at=twin_at
        )
