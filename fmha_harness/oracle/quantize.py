"""Quantizes a probe's values as the case says. The reference then works from the decoded ones."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.attention.cache_format import CacheFormat
from fmha_harness.attention.format import Encoded, Format
from fmha_harness.attention.formats import CACHE_FORMATS, FORMATS, FP32, cache_name, input_format
from fmha_harness.attention.precision import quantizers
from fmha_harness.attention.precision.recipes import PER_TENSOR, find_recipe
from fmha_harness.oracle.problem import Problem

GAINS = (0.3, 1 / 0.3, 0.83)
"""For Q, K and V. They leave the scores alone, and keep the three scales apart."""
_EARLIER_STEPS = 4
_GOLDEN = (math.sqrt(5) - 1) / 2
"""Steps of this length round a circle never come back, and neighbours are far apart."""


def gains(problem: Problem) -> tuple[float, ...]:
    return (1 / GAINS[2], GAINS[2], GAINS[2]) if problem.claims.declares("shared_kv") else GAINS


def scale_block(problem: Problem) -> int | None:
    blocks = {"blockwise": quantizers.BLOCKWISE_BLOCK, "mxfp8": quantizers.MX_BLOCK}
    return blocks.get((problem.case.quantizer or "").removesuffix("_ocp"))


def quantize(
    problem: Problem, qkv: Sequence[Sequence[Tensor]], seed: int, held: Sequence[float | Tensor] = ()
) -> list[list[Encoded]]:
    """For each of Q, K and V, the encoding of each batch. The numbers in `held` stay its scales."""
    case, encoded, taken = problem.case, list[list[Encoded]](), [1.0]
    for which, (name, tensors) in enumerate(zip("qkv", qkv, strict=True)):
        format = problem.cache_format if which else CACHE_FORMATS.get(input_format(case.precision).name)
        if format is None:
            encoded.append([Encoded(tensor, tensor, 1.0) for tensor in tensors])
        elif name == "v" and problem.claims.declares("shared_kv"):
            encoded.append([_start_of(problem, k) for k in encoded[1]])
        elif (case.quantizer or "current") in PER_TENSOR:
            scale = _distinct(_tensor_scale(problem, tensors, format, seed), taken) if format.largest else 1.0
            scale = fixed if held and isinstance(fixed := held[which], float) else scale
            kind = problem.kv_scales if which else "tensor"
            scales = _scales(kind, scale, tensors, format, turn=seed % 997 + 500 * which)
            encoded.append(list(map(partial(_with_scale, format), tensors, scales)))
        elif scale_block(problem):
            # A block lies along the axis that its matmul sums over: channels for Q and K, keys for V.
            axis = -2 if name == "v" else -1
            encoded.append([_by_blocks(problem, tensor, FORMATS[format.name], axis) for tensor in tensors])
        else:
            own = partial(
                FORMATS[cache_name(case)].quantize, quantizer=case.quantizer or "", layout=problem.layout
            )
            encoded.append(list(map(own, tensors)))
    return encoded


def width_of_v(problem: Problem, k: Tensor) -> int:
    """Of a V that is a view of the start of `k`, whose elements may hold several values each."""
    return problem.dv // max(problem.d // k.shape[-1], 1)


def _start_of(problem: Problem, k: Encoded) -> Encoded:
    data, blocks = (
        part if part is None else part[..., : width_of_v(problem, part)] for part in (k.data, k.block_scales)
    )
    return Encoded(data, k.decoded[..., : problem.dv], k.scale, blocks)


def _with_scale(format: CacheFormat, values: Tensor, scale: float | Tensor) -> Encoded:
    stored = format.store(values.float() / scale)
    return Encoded(stored.data, format.load(stored) * scale, scale, stored.block_scales)


def _scales(
    kind: str | None, scale: float, tensors: Sequence[Tensor], format: CacheFormat, turn: int
) -> list[float | Tensor]:
    """For each batch: a number, or a tensor that broadcasts against it. No two entries are alike."""
    if kind in (None, "tensor"):
        return [float(torch.tensor(scale, dtype=torch.float32, device="cpu"))] * len(tensors)
    scales, first = list[float | Tensor](), 0
    for tensor in tensors:
        count, heads, keys, _ = tensor.shape
        steps = partial(torch.arange, dtype=torch.float64, device=tensor.device)
        needed: float | Tensor = scale
        if kind == "token":  # sequences that share their first pages must get the same scales there
            entry, needed = steps(keys * heads).view(keys, heads).T[None], format.token_scales(tensor)
            needed = needed.clamp(min=scale * 2.0**-12)
        else:
            sequence = steps(first, first + count) * (kind == "batch_head")
            entry, first = (sequence[:, None] * heads + steps(heads))[..., None], first + count
        scales.append((format.headroom ** ((entry + turn) * _GOLDEN % 1)).float()[..., None] * needed)
    return scales


def _tensor_scale(problem: Problem, tensors: Sequence[Tensor], format: CacheFormat, seed: int) -> float:
    largest, target = max(map(quantizers.amax, tensors)), replace(FP32, target=format.largest)
    if problem.case.quantizer != "delayed":
        return quantizers.current_scale(largest, target)
    recipe = find_recipe(problem.case.recipe or "bf16_with_fp8_mixed")
    delayed = quantizers.DelayedScaling(
        target,
        history=recipe.fp8_amax_history_len,
        margin=recipe.fp8_margin,
        algorithm=recipe.fp8_amax_compute_algo,
    )
    draw = random.Random(f"{seed} {largest}")
    for _ in range(_EARLIER_STEPS):  # like this step, but not the same, so that some cases clip
        delayed.record(largest * draw.uniform(0.7, 1.1))
    return delayed.scale


def _distinct(scale: float, taken: list[float]) -> float:
    """A dropped or swapped scale shows only if none is near 1 or near another."""
    while any(0.8 < scale / other < 1.25 for other in taken):
        scale *= 1.3
    taken.append(scale)
    return scale


def _by_blocks(problem: Problem, tensor: Tensor, format: Format, axis: int) -> Encoded:
    if problem.case.quantizer == "blockwise":
        part = quantizers.blockwise(tensor, format, axis=axis)
    else:
        rounding = "ocp" if problem.case.quantizer == "mxfp8_ocp" else "nvidia"
        part = quantizers.mxfp8(tensor, format, axis=axis, rounding=rounding)
    return Encoded(part.data, part.decode(), part.scale)
