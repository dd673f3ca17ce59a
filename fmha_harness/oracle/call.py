"""The guarded arguments of one call of the kernel, and its result read back."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.features.run import FAR_PROBES, GUARDS
from fmha_harness.attention.parts import Parameter
from fmha_harness.oracle.comparison import Output
from fmha_harness.oracle.fault import Fault
from fmha_harness.oracle.inputs import Batch, Inputs, not_a_number
from fmha_harness.oracle.keys import KeysAndValues
from fmha_harness.oracle.layouts import pack, padded, unpack
from fmha_harness.oracle.memory import (
    Guarded,
    bits,
    contiguous_strides,
    far_strides,
    same_bits,
    scattered_strides,
)
from fmha_harness.oracle.problem import Problem


class Call:
    def __init__(
        self,
        problem: Problem,
        inputs: Inputs,
        batches: Sequence[Batch],
        *,
        with_out: bool,
        like: Call | None = None,
    ) -> None:
        """`like` is a call whose tensors are to take over the contents of this one's."""
        self.problem, self.q_layout = problem, problem.q_layout
        self.real_batches, self.real_sequences = batches, sum(len(batch.q) for batch in batches)
        dummies = len(like.lengths) - self.real_sequences if like else problem.case.dummies
        self.batches = [*batches, batches[-1].dummies(problem, dummies)] if dummies else batches
        self.lengths: list[tuple[int, int]] = [
            batch.group[1:] for batch in self.batches for _ in range(len(batch.q))
        ]
        self._rows: int = sum(queries for queries, _ in self.lengths)
        if dummies and self.q_layout == "thd":  # their rows follow the last sequence, and belong to none
            self._rows = like._rows if like else self._rows + dummies
        self.random = random.Random(inputs.seed)
        self.far = FAR_PROBES.get(inputs.probe.memory, 0)
        self.arguments: dict[str, Any] = dict(batches[0].arguments)
        self._is_strided = inputs.probe.memory == "strided"
        self._guarded: dict[str, Guarded] = {}
        self.returned: list[tuple[str, Tensor]] = []
        """The tensors that its launches have given, by name, apart from views of its arguments."""
        self._signed = ["k", "v"]
        self._has_guards = GUARDS not in problem.case.skipped_probes
        self.capacity: int = like.capacity if like else max(keys for _, keys in self.lengths)
        self.give_rows("q", [batch.fed[0] for batch in self.batches])
        self._keys = self._give_keys()
        for name in [name for name in batches[0].arguments if name in PARAMETERS and PARAMETERS[name].axes]:
            self._give_drawn(PARAMETERS[name])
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
        self.give(name, self._packed(by_batch))
        self._signed.append(name)

    def give_view(self, name: str, view: Tensor) -> None:
        """In place of a tensor of its own."""
        self.arguments[name] = view
        del self._guarded[name]

    def new_slots(self) -> Tensor:
        return self._keys.new_slots(self._rows)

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
        self._keys.writes = [write.negated() for write in self._keys.writes]

    def take_over(self, other: Call) -> None:
        """The same tensors, with the contents of another call's, which are no larger."""
        self.real_batches, self._keys.writes = other.real_batches, other._keys.writes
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
        try:
            self._keys.check_writes()
        except Fault as fault:
            faults.append(fault)
        return faults

    def read(self, result: Any) -> list[Output]:
        """The output of each batch, copied, since the kernel may use its memory again."""
        if faults := self.input_faults():
            raise faults[0]
        out, lse = self.split(result)
        self.note_returned({"output": out, "LSE": lse})
        outs = self.unpacked(self._copy(out), self.q_layout)
        if lse is None:
            return [Output(part, None) for part in outs]
        packed = self.q_layout == "thd"
        lses = self.unpacked(self._copy(lse.T if packed else lse)[..., None], "thd" if packed else "bhsd")
        return [Output(part, sums[..., 0]) for part, sums in zip(outs, lses, strict=True)]

    def note_returned(self, tensors: Mapping[str, Tensor | None]) -> None:
        given = {guarded.view.untyped_storage().data_ptr() for guarded in self._guarded.values()}
        for name, tensor in tensors.items():
            if type(tensor) is Tensor and tensor.untyped_storage().data_ptr() not in given:
                self.returned.append((name, tensor.detach()))

    def unpacked(self, rows: Tensor, layout: str) -> list[Tensor]:
        """Each batch's part of a result, without the dummies."""
        queries = [batch.q for batch in self.real_batches]
        real = sum(len(q) * (q.shape[2] if layout == "thd" else 1) for q in queries)
        return unpack(rows[:real], queries, layout)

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

    def _packed(self, by_batch: Sequence[Tensor], padding: float | None = None) -> Tensor:
        """Laid out as Q is."""
        whole = pack(by_batch, self.q_layout)
        if self.q_layout != "thd" or len(whole) == self._rows:
            return whole
        shape = (self._rows - len(whole), *whole.shape[1:])
        rest = not_a_number(shape, whole) if padding is None else whole.new_full(shape, padding)
        return torch.cat([bits(whole), bits(rest)]).view(whole.dtype)

    def _give_keys(self) -> KeysAndValues:
        cache = next(filter(None, (feature.cache(self) for feature in self.problem.features)), None)
        keys = KeysAndValues(self.problem, self.batches, len(self.real_batches), cache, self._allocate)
        self._guarded |= keys.guarded
        self.arguments |= keys.arguments
        for name, layout, side in (
            ("cu_seqlens_q", self.q_layout, 0),
            ("cu_seqlens_kv", self.problem.layout, 1),
        ):
            if layout == "thd":
                self.give_integers(name, [0, *accumulate(lengths[side] for lengths in self.lengths)])
        self.capacity = cache.capacity if cache else self.capacity
        return keys

    def _give_drawn(self, parameter: Parameter) -> None:
        name, tensors = parameter.name, [batch.arguments[parameter.name] for batch in self.batches]
        if parameter.follows_q:
            whole = self._packed(tensors, parameter.padding or 0)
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

    def _allocate(self, name: str, shape: Sequence[int], dtype: torch.dtype, skipped: int = 0) -> Guarded:
        strides = contiguous_strides(shape)
        if len(shape) > 2 and not self.problem.claims.contiguous and not skipped:
            if self._is_strided:
                strides = scattered_strides(shape, self.random)
            elif self.far and _may_be_huge(name):
                strides = far_strides(shape, self.far)
        self._guarded[name] = Guarded(name, shape, dtype, self.problem.device, strides, skipped=skipped)
        return self._guarded[name]


def _may_be_huge(name: str) -> bool:
    """Of the features' tensors, only those with an element for each score grow so large."""
    axes = PARAMETERS[name].axes if name in PARAMETERS else ""
    return axes in ("", "bhqk") and "scale" not in name


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device.type}"
    return "None" if value is None else f"a {type(value).__name__}"
