"""The number formats of a user's tensors, and the scales of the quantized ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.cache_format import CacheFormat, Stored
from fmha_harness.attention.caches import known_formats
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features.cache_scales import KV_SCALES
from fmha_harness.attention.formats import CACHE_FORMATS, FORMATS, KV_PRECISIONS
from fmha_harness.attention.own_formats import require_well_formed
from fmha_harness.attention.parts import Setting
from fmha_harness.attention.precision.quantizers import apply_scale
from fmha_harness.oracle.memory import bits
from fmha_harness.tensors.call import ArgumentError, read_number, read_tensor, require
from fmha_harness.tensors.sequences import SequenceRun, Sequences

SCALING = ("q_scale", "k_scale", "v_scale", "scale_block", "k_block_scales", "v_block_scales")
_BY_TYPE = ("fp32", "fp16", "bf16", "e4m3", "e5m2", "int8")
"""The formats that a tensor's type names."""


class Formats(NamedTuple):
    """None for a tensor that is not quantized."""

    q: CacheFormat | None
    kv: CacheFormat | None
    setting: Setting
    """The fields of a case that say so."""


def formats_of(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, given: Mapping[str, Any], claims: Claims
) -> Formats:
    own = _named_by(q) or ("hif8" if q.dtype == torch.uint8 and "hif8" in claims.precisions else None)
    if q.dtype == torch.uint8 and not own:
        raise ArgumentError(
            'q is uint8, which does not tell its format; if that is HiFloat8, pass precisions="hif8"'
        )
    require(own, "q", q, "of type float16, bfloat16 or float32, or of an 8-bit type")
    assert own
    setting, cache = {"precision": "fp16_fp32" if own == "fp16" else own}, CACHE_FORMATS.get(own)
    if FORMATS[own].bits == 16 and (k.dtype, k.shape[-1]) != (q.dtype, q.shape[-1]):
        name, cache = _cache_format(q, k, given, claims)
        setting |= {"kv_precision": "e4m3" if name == "e5m2" else name} if name else {}  # bounded alike
    require("kv_precision" in setting or k.dtype == q.dtype, "k", k, f"of the type of q, {q.dtype}")
    require(v.dtype == k.dtype, "v", v, f"of the type of k, {k.dtype}")
    if FORMATS[own].bits == 8:
        require(
            out.dtype in (torch.float16, torch.bfloat16), "out", out, "float16 or bfloat16 for 8-bit inputs"
        )
        setting["output_precision"] = "fp16" if out.dtype == torch.float16 else "bf16"
    else:
        require(out.dtype == q.dtype, "out", out, f"of the type of q, {q.dtype}, as the kernel returned it")
    return Formats(CACHE_FORMATS.get(own), cache, setting)


def _named_by(tensor: Tensor) -> str | None:
    return next((name for name in _BY_TYPE if FORMATS[name].dtype == tensor.dtype), None)


def sample_of(format: CacheFormat, dim: int) -> Stored | None:
    """None if it holds no such head size."""
    is_held = dim == format.mla_dims[0] if format.mla_dims else dim and dim % format.head_size_multiple == 0
    return format.store(torch.zeros(1, dim, device="cpu")) if is_held else None


def _cache_format(
    q: Tensor, k: Tensor, given: Mapping[str, Any], claims: Claims
) -> tuple[str | None, CacheFormat | None]:
    """The one that the type names, or else the one among those declared that has these shapes."""
    require_well_formed(claims)
    known = known_formats(claims)
    declared, named, scales = (
        {n: known[n] for n in claims.kv_precisions},
        _named_by(k),
        given.get("k_block_scales"),
    )

    def holds(format: CacheFormat) -> bool:
        sample = sample_of(format, q.shape[-1])
        if (
            not sample
            or sample.data.shape[-1] != k.shape[-1]
            or sample.data.element_size() != k.element_size()
        ):
            return False
        return not named or sample.data.dtype == k.dtype

    def has_such_scales(format: CacheFormat) -> bool:
        sample = sample_of(format, q.shape[-1])
        return getattr(sample and sample.block_scales, "shape", ())[-1:] == getattr(scales, "shape", ())[-1:]

    fitting = [name for name, format in declared.items() if holds(format)]
    fitting = [name for name in fitting if has_such_scales(declared[name])] or fitting
    if len(fitting) == 1:
        return fitting[0], declared[fitting[0]]
    if not fitting and (named or k.element_size() > 1):
        return (named, known[named]) if named in known else (None, None)
    what = (
        f"k is {str(k.dtype).removeprefix('torch.')}, with {k.shape[-1]} elements for {q.shape[-1]} channels"
    )
    if declared and not fitting:
        raise ArgumentError(f"{what}, which does not fit kv_precisions={', '.join(declared)}")
    choices = fitting or [name for name, format in known.items() if name in KV_PRECISIONS and holds(format)]
    raise ArgumentError(
        f"{what}, which does not tell its format; name that in kv_precisions: "
        + ", ".join([*choices, *([] if fitting else ["or a CacheFormat of your own"])])
    )


class Decoded(NamedTuple):
    stored: Stored
    scale: float | Tensor
    values: Tensor


class Decoder:
    """For one of q, k and v."""

    def __init__(
        self,
        which: str,
        tensor: Tensor,
        dim: int,
        format: CacheFormat | None,
        given: Mapping[str, Any],
        sequences: Sequences,
        kind: str | None,
    ) -> None:
        """`kind` is the declared `kv_scales`, if there is one."""
        self._which, self._format, self._sequences, self._kind = which, format, sequences, kind
        self._name, self._block = f"{which}_scale", given.get("scale_block", 1)
        self._axis = -2 if which == "v" else -1  # the one that its matmul sums over
        self._given = given.get(self._name, 1.0)
        require(isinstance(self._block, int) and self._block > 0, "scale_block", self._block, "above 0")
        self._stored = self._read(tensor, dim, given.get(f"{which}_block_scales"))
        self._scale = self._read_scale(self._given, tensor)

    def decode(self, run: SequenceRun, *, with_new: bool, new_codes: Tensor | None = None) -> Decoded:
        """`with_new` takes the keys that the call appends from the cache too."""

        def part(tensor: Tensor) -> Tensor:
            if self._which == "q":
                return self._sequences.rows(tensor, run)
            return self._sequences.cached(tensor, run, with_new=with_new)

        data, block_scales = self._stored
        data = (
            part(data)
            if new_codes is None
            else torch.cat([bits(part(data)), bits(new_codes)], 2).view(data.dtype)
        )
        stored, scale = Stored(data, None if block_scales is None else part(block_scales)), self._scale
        if isinstance(scale, Tensor):
            scale = (part(scale) if self._kind == "token" else scale[run.sequences]).to(data.device)
        if not self._format:
            return Decoded(stored, scale, data)
        values, factor = self._format.load(stored), scale
        if isinstance(scale, Tensor):
            shape = list(values.shape)
            shape[self._axis] = -(-shape[self._axis] // self._block)
            factor = scale[:, :, : shape[2]]
            fits = all(size in (1, wanted) for size, wanted in zip(factor.shape, shape, strict=True))
            require(fits, self._name, self._given, f"one that broadcasts to {shape}, with heads before rows")
            factor = factor.expand(shape)
        return Decoded(stored, scale, apply_scale(values, factor, self._block, self._axis))

    def _read(self, tensor: Tensor, dim: int, block_scales: Any) -> Stored:
        format, name = self._format, f"{self._which}_block_scales"
        require(block_scales is None or (format and format.block_scales), name, block_scales, "left out")
        if not format:
            return Stored(tensor)
        sample = sample_of(format, dim)
        fits = sample and sample.data.shape[-1] == tensor.shape[-1]
        require(fits, self._which, tensor, f"one whose last axis holds {dim} channels as {format.name}")
        assert sample
        parts = {self._which: tensor.view(sample.data.dtype)}
        if sample.block_scales is not None:
            shape, dtype = [*tensor.shape[:-1], sample.block_scales.shape[-1]], sample.block_scales.dtype
            fits = isinstance(block_scales, Tensor) and list(block_scales.shape) == shape
            fits = fits and block_scales.element_size() == dtype.itemsize
            require(fits, name, block_scales, f"a {dtype} tensor of shape {shape}, for {format.name}")
            parts[name] = read_tensor(name, block_scales, None).to(tensor.device).view(dtype)
        if format.page_order:
            is_paged = self._sequences.layout == "paged" and tensor.shape[1] % format.page_size_multiple == 0
            require(is_paged, self._which, tensor, f"pages of a multiple of {format.page_size_multiple} keys")
            parts = {name: format.in_plain_order(name, bits(p)).view(p.dtype) for name, p in parts.items()}
        return Stored(*parts.values())

    def _read_scale(self, scale: Any, tensor: Tensor) -> float | Tensor:
        """A tensor has four axes, unless it is laid out as the cache is."""
        has_scale, sequences = bool(self._format and self._format.largest), self._sequences
        why = f"has no such scale in {self._format.name}" if self._format else "is not quantized"
        batch, left_out = len(sequences.queries), f"left out, as {self._which} {why}"
        if self._kind and has_scale:
            shape = {"head": [sequences.kv_heads], "batch_head": [batch, sequences.kv_heads]}
            wanted = shape.get(self._kind, list(tensor.shape[:-1]))
            fits = isinstance(scale, Tensor) and scale.is_floating_point() and list(scale.shape) == wanted
            words = f'floats of shape {wanted}: kv_scales="{self._kind}" means {KV_SCALES[self._kind]}'
            require(fits, self._name, scale, words)
            scales, self._block = read_tensor(self._name, scale, None).to(tensor.device, torch.float32), 1
            return (
                scales[..., None]
                if self._kind == "token"
                else scales[..., None, None].expand(batch, -1, 1, 1)
            )
        if not isinstance(scale, Tensor) or scale.numel() == 1:
            number, self._block = read_number(self._name, scale), 1
            require(has_scale or number == 1, self._name, scale, left_out)
            return number
        scales = read_tensor(self._name, scale, None).float()
        require(has_scale, self._name, scales, left_out)
        dims = {"thd": (1, 2), "paged": (2,)}.get(sequences.layout, (2, 4))
        words = f"a number, or [batch, ...] with {' or '.join(map(str, dims))} axes"
        words += '; for other shapes pass kv_scales="head" or "token"' * (self._which != "q")
        require(scales.dim() in dims and len(scales) in (1, batch), self._name, scales, words)
        if scales.dim() == 4 and sequences.layout == "bshd":
            scales = scales.transpose(1, 2)
        return scales[(..., *[None] * (4 - scales.dim()))].expand(batch, -1, -1, -1)
