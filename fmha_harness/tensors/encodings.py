"""The number formats of a user's tensors, and the scales of the 8-bit ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fmha_harness.attention.format import Format
from fmha_harness.attention.formats import format_stored_as
from fmha_harness.attention.parts import Setting
from fmha_harness.attention.precision.quantizers import apply_scale
from fmha_harness.tensors.call import read_number, read_tensor, require
from fmha_harness.tensors.sequences import SequenceRun, Sequences

SCALING = ("q_scale", "k_scale", "v_scale", "scale_block")


def formats_of(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> tuple[Format, Format, Setting]:
    """That of q, that of k and v, and the fields of a case that say so."""
    own, cache = format_stored_as(q.dtype), format_stored_as(k.dtype, is_cache=k.dtype != q.dtype)
    require(own is not None, "q", q, "of type float16, bfloat16 or float32, or of an 8-bit type")
    assert own
    setting = {"precision": "fp16_fp32" if own.name == "fp16" else own.name}
    if own.bits == 16 and cache and cache.bits <= 8:
        setting["kv_precision"] = cache.name if cache.cache_flag else "e4m3"  # bounded alike
    else:
        require(cache is own, "k", k, f"of the type of q, {q.dtype}")
    require(v.dtype == k.dtype, "v", v, f"of the type of k, {k.dtype}")
    if own.bits == 8:
        require(
            out.dtype in (torch.float16, torch.bfloat16), "out", out, "float16 or bfloat16 for 8-bit inputs"
        )
        setting["output_precision"] = "fp16" if out.dtype == torch.float16 else "bf16"
    else:
        require(out.dtype == q.dtype, "out", out, f"of the type of q, {q.dtype}, as the kernel returned it")
    return own, cache or own, setting


class Decoder:
    """For one of q, k and v."""

    def __init__(self, which: str, format: Format, given: dict[str, Any], sequences: Sequences) -> None:
        self._name, self._format, self._block = f"{which}_scale", format, given.get("scale_block", 1)
        self._axis = -2 if which == "v" else -1  # the one that its matmul sums over
        self._given = scale = given.get(self._name, 1.0)
        require(isinstance(self._block, int) and self._block > 0, "scale_block", self._block, "above 0")
        if not isinstance(scale, Tensor) or scale.numel() == 1:
            scale, self._block = read_number(self._name, scale), 1
            require(
                format.bits <= 8 or scale == 1, self._name, scale, f"left out, as {which} is not quantized"
            )
        else:
            scale = read_tensor(self._name, scale, None).float()
            require(format.bits <= 8, self._name, scale, f"left out, as {which} is not quantized")
            dims = {"thd": (1, 2), "paged": (2,)}.get(sequences.layout, (2, 4))
            is_right = scale.dim() in dims and len(scale) in (1, len(sequences.queries))
            require(
                is_right,
                self._name,
                scale,
                f"a number, or [batch, ...] with {' or '.join(map(str, dims))} axes",
            )
            if scale.dim() == 4 and sequences.layout == "bshd":
                scale = scale.transpose(1, 2)
            scale = scale[(..., *[None] * (4 - scale.dim()))].expand(len(sequences.queries), -1, -1, -1)
        self._scale: float | Tensor = scale

    def scale(self, run: SequenceRun) -> float | Tensor:
        return self._scale[run.sequences] if isinstance(self._scale, Tensor) else self._scale

    def decode(self, stored: Tensor, run: SequenceRun) -> Tensor:
        if self._format.bits > 8:
            return stored
        values, scale = self._format.decode(stored), self.scale(run)
        if isinstance(scale, Tensor):
            shape = list(values.shape)
            shape[self._axis] = -(-shape[self._axis] // self._block)
            scale = scale[:, :, : shape[2]].to(values.device)
            fits = all(size in (1, wanted) for size, wanted in zip(scale.shape, shape, strict=True))
            require(fits, self._name, self._given, f"one that broadcasts to {shape}, with heads before rows")
            scale = scale.expand(shape)
        return apply_scale(values, scale, self._block, self._axis)
