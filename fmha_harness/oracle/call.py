"""The guarded arguments of one call of the kernel, and its result read back."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.features.run import GUARDS
from fmha_harness.attention.parts import Parameter
from fmha_harness.attention.views import Cache
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.inputs import Batch, Inputs
from fmha_harness.oracle.layouts import pack, padded, stored, unpack
from fmha_harness.oracle.memory import (
    Guarded,
    bits,
    contiguous_strides,
    far_strides,
    same_bits,
    scattered_strides,
)
from fmha_harness.oracle.padding import padding_bits
from fmha_harness.oracle.problem import Problem
from fmha_harness.oracle.quantize import scale_block


class Call:
    def __init__(self, problem: Problem, inputs: Inputs, batches: Sequence[Batch], *, with_out: bool) -> None:
        self.problem, self.batches, self.q_layout = problem, batches, problem.q_layout
        self.lengths = [batch.group[1:] for batch in batches for _ in range(len(batch.q))]
        self.random = random.Random(inputs.seed)
        self.is_far = inputs.probe.memory == "far"
        self.arguments: dict[str, Any] = dict(batches[0].arguments)
        self._is_strided = inputs.probe.memory == "strided"
        self._guarded: dict[str, Guarded] = {}
        self._signed = ["k", "v"]
        self._has_guards = GUARDS not in problem.case.skipped_probes
        self._padding = padding_bits(problem, batches)
        self.capacity = max(keys for _, keys in self.lengths)
        self.give_rows("q", [batch.fed[0] for batch in batches])
        self._cache = self._give_keys()
        for name in [name for name in batches[0].arguments if name in PARAMETERS and PARAMETERS[name].axes]:
            self._give_drawn(PARAMETERS[name])
        if batches[0].scales:
            self._give_scales()
        self._shape = (*self.arguments["q"].shape[:-1], problem.dv)
        self._dtype = problem.arithmetic.output.dtype
        self._out = self._allocate("out", self._shape, self._dtype) if with_out else None
        if self._out:
            self.arguments["out"] = self._out.view
        for feature in problem.features:
            feature.arrange(self)
        for name in self.arguments if problem.case.backward else ():
            if name in ("q", "k", "v") or (name in PARAMETERS and PARAMETERS[name].gradient):
                self.arguments[name] = self.arguments[name].detach().requires_grad_()

    @property
    def qkv(self) -> list[Tensor]:
        return [self.arguments[name] for name in "qkv"]

    @property
    def features(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.arguments.items()
            if value is not None and name not in ("q", "k", "v")
        }

    def indices(self, count: int) -> Tensor:
        return torch.arange(count)

    def give(self, name: str, values: Tensor) -> None:
        self.arguments[name] = self.place(name, values).view

    def give_integers(self, name: str, values: Sequence[int] | Tensor) -> None:
        self.give(name, torch.as_tensor(values, dtype=torch.int32))

    def give_rows(self, name: str, by_batch: Sequence[Tensor]) -> None:
        """A tensor that is laid out as Q is, and changes its sign with Q."""
        self.give(name, pack(by_batch, self.q_layout))
        self._signed.append(name)

    def give_view(self, name: str, view: Tensor) -> None:
        """In place of a tensor of its own."""
        self.arguments[name] = view
        del self._guarded[name]

    def leave_last_keys_to_kernel(self) -> None:
        """Each sequence's keys and values for its own queries are not in the cache before the call, but must
        be after it."""
        assert self._cache
        format = self.problem.format
        for name, which in (("k", 1), ("v", 2)):
            before, after, slack = [], [], []
            for batch in self.batches:
                old, fed = batch.group.keys - batch.group.queries, batch.fed[which]
                exact = batch.transformed_qk(self.problem, *batch.fed[:2])[1] if name == "k" else fed
                before.append(fed.clone())
                bits(before[-1])[:, :, old:] = self._padding[name]
                after.append(torch.cat([fed[:, :, :old], exact[:, :, old:].to(fed.dtype)], 2))
                size = exact.float().abs().nan_to_num()
                error = 2 * format.roundoff * size + 2.0**-22 * size.amax(-1, keepdim=True) + 2 * format.tiny
                slack.append(torch.full_like(size, 2.0**-126) if exact is fed else error)
                slack[-1][:, :, :old] = 0
            self._guarded[name].fill(stored(before, self._cache, elsewhere=self._padding[name]))
            self._guarded[name].expect_writes(
                stored(after, self._cache, elsewhere=self._padding[name]),
                stored(slack, self._cache, elsewhere=0),
            )

    def place(self, name: str, values: Tensor) -> Guarded:
        guarded = self._allocate(name, values.shape, values.dtype)
        guarded.fill(values)
        return guarded

    def prepare(self) -> None:
        for guarded in self._guarded.values():
            guarded.reset()
        if self._out:
            self._out.poison()
        if self._out and self.problem.case.backward:  # filling it tied it to the last call's graph
            self.arguments["out"] = self._out.view = self._out.view.detach()

    def negate(self) -> None:
        for name in self._guarded.keys() & self._signed:
            self._guarded[name].negate()

    def take_over(self, other: Call) -> None:
        """The same tensors, with the contents of another call's, which are no larger."""
        self.batches = other.batches
        for name, guarded in self._guarded.items():
            guarded.take_over(other._guarded[name])

    def input_faults(self) -> list[Fault]:
        """Of the tensors that don't hold what they should after the call. Stray writes come first."""
        faults = []
        for guarded in self._guarded.values():
            try:
                guarded.check_unchanged()
            except Fault as fault:
                if self._has_guards or not guarded.restore():
                    faults.append(fault)
        return sorted(faults, key=lambda fault: not fault.is_about_memory)

    def read(self, result: Any) -> list[Output]:
        """The output of each batch, copied, since the kernel may use its memory again."""
        if faults := self.input_faults():
            raise faults[0]
        out, lse = self.split(result)
        queries = [batch.q for batch in self.batches]
        outs = unpack(self._copy(out), queries, self.q_layout)
        if lse is None:
            return [Output(part, None) for part in outs]
        packed = self.q_layout == "thd"
        lses = unpack(self._copy(lse.T if packed else lse)[..., None], queries, "thd" if packed else "bhsd")
        return [Output(part, sums[..., 0]) for part, sums in zip(outs, lses, strict=True)]

    def split(self, result: Any) -> tuple[Tensor, Tensor | None]:
        """The output and the LSE in what the kernel returned, if they have the right form."""
        lse = None
        if self.arguments.get("return_lse"):
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise Fault("return", f"with return_lse it must return (out, lse), not {_describe(result)}")
            result, lse = result
            rows = (
                self._shape[:-1] if self.q_layout == "bhsd" else (*self._shape[:-3], *self._shape[-2:-4:-1])
            )
            self._require("its LSE", lse, rows, (torch.float32, torch.float64))
        elif isinstance(result, tuple):
            advice = "If it also returns the LSE, do that only when a parameter return_lse is true"
            raise Fault("return", f"its output is a tuple, but should be one tensor. {advice}")
        if self._out is None or result is not None:
            self._require("its output", result, self._shape, (self._dtype,))
        if self._out is None:
            return result, lse
        if result is not None and not same_bits(result.detach(), self._out.view):
            raise Fault("return", "it returned one result, but left another in `out`")
        return self._out.view if result is None else result, lse

    def finish(self) -> None:
        self._guarded.get("v", self._guarded["k"]).poison()  # first, since it may lie in K's buffer
        for guarded in self._guarded.values() if self._has_guards else ():
            guarded.check_surroundings()

    def _give_keys(self) -> Cache | None:
        cache = next(filter(None, (feature.cache(self) for feature in self.problem.features)), None)
        for name, which in (("k", 1), ("v", 2)):
            tensors = [batch.fed[which] for batch in self.batches]
            if cache:
                values = stored(tensors, cache, elsewhere=self._padding[name])
                guarded = self._allocate_pool(name, values, cache)
                guarded.pad_with(self._padding[name])
            else:
                values = pack(tensors, self.problem.layout)
                guarded = self._allocate(name, values.shape, values.dtype)
            guarded.fill(values)
            self.arguments[name] = guarded.view
        for name, layout, side in (
            ("cu_seqlens_q", self.q_layout, 0),
            ("cu_seqlens_kv", self.problem.layout, 1),
        ):
            if layout == "thd":
                self.give_integers(name, [0, *accumulate(lengths[side] for lengths in self.lengths)])
        self.capacity = cache.capacity if cache else self.capacity
        return cache

    def _give_drawn(self, parameter: Parameter) -> None:
        name, tensors = parameter.name, [batch.arguments[parameter.name] for batch in self.batches]
        if parameter.follows_q:
            whole = pack(tensors, self.q_layout)
        elif "b" in parameter.axes:
            keys = self.capacity if parameter.axes.endswith("k") and self.problem.layout != "paged" else 0
            whole = padded(
                tensors, parameter.padding or 0, -(-keys // self.arguments.get(parameter.key_unit or "", 1))
            )
        else:
            whole = tensors[0]
        if parameter.may_be_expanded and not self.problem.claims.contiguous:
            distinct = whole[tuple(slice(None) if stride else slice(1) for stride in whole.stride())]
            self.arguments[name] = self.place(name, distinct).view.expand(whole.shape)
        else:
            self.give(name, whole)

    def _give_scales(self) -> None:
        self.arguments["scale_block"] = scale_block(self.problem)
        for which, name in enumerate(("q_scale", "k_scale", "v_scale")):
            scales = [batch.scales[which] for batch in self.batches]
            tensors = [scale for scale in scales if isinstance(scale, Tensor)]
            self.arguments[name] = self.place(name, torch.cat(tensors)).view if tensors else scales[0]

    def _require(
        self, what: str, value: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
    ) -> None:
        device = self.problem.device.type
        right = isinstance(value, Tensor) and value.shape == shape and value.dtype in dtypes
        if not right or value.device.type != device:
            wanted = f"a {dtypes[0]} tensor of shape {list(shape)} on {device}"
            raise Fault("return", f"{what} is {_describe(value)}, but should be {wanted}")

    def _copy(self, tensor: Tensor) -> Tensor:
        """A plain tensor, since a subclass of the kernel's would have a say in the comparison."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.problem.oracle_device)
        copy.copy_(tensor.detach())
        return copy

    def _allocate_pool(self, name: str, values: Tensor, cache: Cache) -> Guarded:
        if cache.heads_first is None:
            return self._allocate(name, values.shape, values.dtype, cache.skipped)
        if name == "v" and cache.fused_axis is not None:
            self._guarded[name] = self._guarded["k"].twin(name)
            return self._guarded[name]
        pages, size, heads, dim = values.shape
        page = size * heads * dim
        within = (dim, size * dim, 1) if cache.heads_first else (heads * dim, dim, 1)
        step, twin_at = {None: (page, 0), 0: (page, (pages + cache.skipped) * page), 1: (2 * page, page)}[
            cache.fused_axis
        ]
        self._guarded[name] = Guarded(
            name,
            values.shape,
            values.dtype,
            self.problem.device,
            (step, *within),
            skipped=cache.skipped,
            twin_at=twin_at,
        )
        return self._guarded[name]

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, skipped: int = 0) -> Guarded:
        strides = contiguous_strides(shape)
        if len(shape) > 2 and not self.problem.claims.contiguous and not skipped:
            if self._is_strided:
                strides = scattered_strides(shape, self.random)
            elif self.is_far and not (name in PARAMETERS and PARAMETERS[name].axes):
                strides = far_strides(shape)
        self._guarded[name] = Guarded(name, shape, dtype, self.problem.device, strides, skipped=skipped)
        return self._guarded[name]


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device.type}"
    return "None" if value is None else f"a {type(value).__name__}"
