"""Lays a case's inputs out as the kernel takes them, and reads its result back."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fmha_harness.oracle.compare import Output
from fmha_harness.oracle.finding import Fault
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.memory import FAR, Guarded, bits, contiguous_strides, far_strides, scattered_strides
from fmha_harness.oracle.problem import Problem, dtype_of
from fmha_harness.oracle.quantize import scale_block

_SPARE_PAGES = 3


def plan_calls(problem: Problem, inputs: Inputs) -> list[list[Batch]]:
    """The batches of each call. Where the layout can't say their lengths, each has its own."""
    same_queries = len({group.queries for group in problem.groups}) == 1
    together = query_layout(problem) == "thd" or (problem.layout == "paged" and same_queries)
    return [inputs.batches] if together else [[batch] for batch in inputs.batches]


def query_layout(problem: Problem) -> str:
    if problem.layout != "paged":
        return problem.layout
    return "thd" if "cu_seqlens_q" in problem.claims.features else "bshd"


def pack(tensors: Sequence[Tensor], layout: str) -> Tensor:
    """From [batch, heads, length, dim] to the layout."""
    if layout != "bhsd":
        tensors = [tensor.transpose(1, 2) for tensor in tensors]
    if layout == "thd":
        tensors = [tensor.flatten(0, 1) for tensor in tensors]
    return tensors[0] if len(tensors) == 1 else torch.cat([bits(t) for t in tensors]).view(tensors[0].dtype)


def unpack(packed: Tensor, like: Sequence[Tensor], layout: str) -> list[Tensor]:
    """The inverse of `pack`, for tensors with the batches and lengths of `like`."""
    if layout == "thd":
        parts = packed.split([len(tensor) * tensor.shape[2] for tensor in like])
        parts = tuple(part.unflatten(0, (len(t), t.shape[2])) for part, t in zip(parts, like, strict=True))
    else:
        parts = packed.split([len(tensor) for tensor in like])
    return [part if layout == "bhsd" else part.transpose(1, 2) for part in parts]


class Call:
    """The guarded arguments of one call of the kernel."""

    def __init__(self, problem: Problem, inputs: Inputs, batches: list[Batch], *, with_out: bool) -> None:
        self._problem, self._batches = problem, batches
        self._memory = inputs.probe.memory
        self._draw = random.Random(inputs.seed)
        self._guarded: list[Guarded] = []
        self._q_layout = query_layout(problem)
        mask = problem.masking
        self.features: dict[str, Any] = {
            "scale": problem.scale,
            "softcap": problem.softcap,
            "causal": mask.causal or None,
            "window": mask.window,
            "chunk_size": mask.chunk_size,
            "dropout_p": problem.case.dropout_p or None,
            "return_lse": problem.case.save_softmax or None,
        }
        q, k, v = ([batch.fed[which] for batch in batches] for which in range(3))
        self.qkv = [self.place("q", pack(q, self._q_layout))]
        if problem.layout == "paged":
            self.qkv += self._paged(k, v)
        else:
            self.qkv += [self.place("k", pack(k, problem.layout)), self.place("v", pack(v, problem.layout))]
        if self._q_layout == "thd":
            self._integers("cu_seqlens_q", [0, *accumulate(_lengths(q))])
        if problem.layout == "thd":
            self._integers("cu_seqlens_kv", [0, *accumulate(_lengths(k))])
        for name, values in (
            ("alibi_slopes", inputs.slopes),
            ("sinks", inputs.sinks),
            ("mask", self._mask()),
        ):
            if values is not None:
                self.features[name] = self.place(name, values).view
        if batches[0].scales:
            self._scales()
        self._shape = (*self.qkv[0].view.shape[:-1], problem.dv)
        self._dtype = dtype_of(problem.arithmetic.output)
        self._out = self._allocate("out", self._shape, self._dtype) if with_out else None
        if self._out:
            self.features["out"] = self._out.view
        self.features = {name: value for name, value in self.features.items() if value is not None}
        if problem.case.backward:
            self._make_leaves()

    @property
    def batches(self) -> list[Batch]:
        return self._batches

    def prepare(self) -> None:
        if self._out:
            self._out.poison()
        if self._out and self._problem.case.backward:  # filling it tied it to the last call's graph
            self.features["out"] = self._out.view = self._out.view.detach()

    def read(self, result: Any) -> list[Output]:
        """The output of each batch, copied, since the kernel may use its memory again."""
        for guarded in self._guarded:
            guarded.check_unchanged()
        out, lse = self.split(result)
        queries = [batch.q for batch in self._batches]
        outs = unpack(self._copy(out), queries, self._q_layout)
        if lse is None:
            return [Output(part, None) for part in outs]
        packed = self._q_layout == "thd"
        lses = unpack(self._copy(lse.T if packed else lse)[..., None], queries, "thd" if packed else "bhsd")
        return [Output(part, sums[..., 0]) for part, sums in zip(outs, lses, strict=True)]

    def split(self, result: Any) -> tuple[Tensor, Tensor | None]:
        """The output and the LSE in what the kernel returned, if they have the right form."""
        lse = None
        if self._problem.case.save_softmax:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise Fault("return", f"with return_lse it must return (out, lse), not {_describe(result)}")
            result, lse = result
            rows = (
                self._shape[:-1] if self._q_layout == "bhsd" else (*self._shape[:-3], *self._shape[-2:-4:-1])
            )
            self._require("its LSE", lse, rows, (torch.float32, torch.float64))
        if self._out is None or result is not None:
            self._require("its output", result, self._shape, (self._dtype,))
        if self._out is None:
            return result, lse
        if result is not None and not torch.equal(bits(result.detach()), bits(self._out.view)):
            raise Fault("return", "it returned one result, but left another in `out`")
        return self._out.view if result is None else result, lse

    def finish(self) -> None:
        for guarded in self._guarded:
            guarded.check_surroundings()

    def _require(
        self, what: str, value: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> None:
        device = self._problem.device.type
        right = isinstance(value, Tensor) and value.shape == shape and value.dtype in dtypes
        if not right or value.device.type != device:
            wanted = f"a {dtypes[0]} tensor of shape {list(shape)} on {device}"
            raise Fault("return", f"{what} is {_describe(value)}, but should be {wanted}")

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._problem.oracle_device, copy=True)

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, skipped: int = 0) -> Guarded:
        strides = contiguous_strides(shape)
        if len(shape) > 2 and not self._problem.claims.contiguous and not skipped:
            if self._memory == "strided":
                strides = scattered_strides(shape, self._draw)
            elif self._memory == "far" and name != "mask":
                strides = far_strides(shape)
        self._guarded.append(Guarded(name, shape, dtype, self._problem.device, strides, skipped=skipped))
        return self._guarded[-1]

    def place(self, name: str, values: Tensor, skipped: int = 0) -> Guarded:
        guarded = self._allocate(name, values.shape, values.dtype, skipped)
        guarded.fill(values)
        return guarded

    def _make_leaves(self) -> None:
        for guarded in self.qkv:
            guarded.view = guarded.view.detach().requires_grad_()
        if "sinks" in self.features:
            self.features["sinks"] = self.features["sinks"].detach().requires_grad_()

    def _integers(self, name: str, values: list[int] | Tensor) -> None:
        self.features[name] = self.place(name, torch.as_tensor(values, dtype=torch.int32)).view

    def _scales(self) -> None:
        self.features["scale_block"] = scale_block(self._problem)
        for which, name in enumerate(("q_scale", "k_scale", "v_scale")):
            scales = [batch.scales[which] for batch in self._batches]
            tensors = [scale for scale in scales if isinstance(scale, Tensor)]
            self.features[name] = self.place(name, torch.cat(tensors)).view if tensors else scales[0]

    def _mask(self) -> Tensor | None:
        """With ragged lengths it is padded with true, so that only the lengths hide the padding."""
        masks = [batch.mask for batch in self._batches if batch.mask is not None]
        if len(masks) <= 1:
            return next(iter(masks), None)
        queries, keys = (max(mask.shape[axis] for mask in masks) for axis in (2, 3))
        pad = torch.nn.functional.pad
        return torch.cat([pad(m, (0, keys - m.shape[3], 0, queries - m.shape[2]), value=True) for m in masks])

    def _paged(self, k: list[Tensor], v: list[Tensor]) -> list[Guarded]:
        """Shuffled pages. Spare ones and the ends of last ones are poison; a spare one pads the table."""
        size, lengths = self._problem.page_size, torch.tensor(_lengths(k))
        pages = (lengths + size - 1) // size
        order = torch.tensor(self._draw.sample(range(int(pages.sum()) + _SPARE_PAGES), int(pages.sum()) + 1))
        table = order[-1].repeat(len(lengths), max(int(pages.max()), 1))
        table[torch.arange(table.shape[1]) < pages[:, None]] = order[:-1]
        slots = (table[..., None] * size + torch.arange(size)).flatten(1)
        slots = slots[torch.arange(slots.shape[1]) < lengths[:, None]]
        smallest_page = size * self._problem.kv_heads * min(k[0].shape[-1], v[0].shape[-1])
        skipped = FAR // smallest_page + 1 if self._memory == "far" else 0
        self._integers("block_table", table + skipped)
        self._integers("kv_lens", lengths)
        pools = []
        for name, tensors in (("k", k), ("v", v)):
            tokens = bits(pack(tensors, "thd"))
            pool = tokens.new_full(((len(order) - 1 + _SPARE_PAGES) * size, *tokens.shape[1:]), -1)
            pool[slots.to(pool.device)] = tokens
            pools.append(self.place(name, pool.unflatten(0, (-1, size)).view(tensors[0].dtype), skipped))
        return pools


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[2] for tensor in tensors for _ in range(len(tensor))]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device.type}"
    return "None" if value is None else f"a {type(value).__name__}"
