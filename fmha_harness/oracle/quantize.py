"""Quantizes a probe's values as the case says. The reference then works from the decoded ones."""

from __future__ import annotations

import random
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fmha_harness.attention.precision import hifloat8_scaling, quantizers
from fmha_harness.attention.precision.formats import FORMATS, Format, input_format
from fmha_harness.attention.precision.recipes import PER_TENSOR, find_recipe
from fmha_harness.oracle.problem import Problem

GAINS = (0.3, 1 / 0.3, 0.83)
"""For Q, K and V. They leave the scores alone, and keep the three scales apart."""
_EARLIER_STEPS = 4


class Encoded(NamedTuple):
    data: Tensor
    decoded: Tensor
    scale: float | Tensor


def scale_block(problem: Problem) -> int | None:
    blocks = {"blockwise": quantizers.BLOCKWISE_BLOCK, "mxfp8": quantizers.MX_BLOCK}
    return blocks.get((problem.case.quantizer or "").removesuffix("_ocp"))


def quantize(problem: Problem, qkv: Sequence[Sequence[Tensor]], seed: int) -> list[list[Encoded]]:
    """For each of Q, K and V, the encoding of each batch."""
    case, encoded, taken = problem.case, [], [1.0]
    q_format = input_format(problem.precision)
    kv_format = FORMATS[case.kv_precision] if case.kv_precision else q_format
    for name, format, tensors in zip("qkv", (q_format, kv_format, kv_format), qkv, strict=True):
        if format.bits > 8:
            encoded.append([Encoded(tensor, tensor, 1.0) for tensor in tensors])
        elif (case.quantizer or "current") in PER_TENSOR:
            scale = _distinct(_tensor_scale(problem, tensors, format, seed), taken)
            parts = [quantizers.with_scale(tensor, format, scale) for tensor in tensors]
            encoded.append([Encoded(part.data, part.decode(), float(part.scale)) for part in parts])
        elif scale_block(problem):
            # A block lies along the axis that its matmul sums over: channels for Q and K, keys for V.
            encoded.append(
                [_by_blocks(problem, tensor, format, -2 if name == "v" else -1) for tensor in tensors]
            )
        else:
            encoded.append(_hifloat8(problem, tensors, colwise=name == "v"))
    return encoded


def _tensor_scale(problem: Problem, tensors: Sequence[Tensor], format: Format, seed: int) -> float:
    largest = max(map(quantizers.amax, tensors))
    if problem.case.quantizer != "delayed":
        return quantizers.current_scale(largest, format)
    recipe = find_recipe(problem.case.recipe or "bf16_with_fp8_mixed")
    delayed = quantizers.DelayedScaling(
        format,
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


def _hifloat8(problem: Problem, tensors: Sequence[Tensor], *, colwise: bool) -> list[Encoded]:
    """A scale for each head of each sequence. In the packed layout each sequence is one group."""
    target = 224.0 if problem.case.quantizer == "hif8_224" else 15.0
    encoded = []
    for tensor in tensors:
        batch, heads, length, _ = tensor.shape
        packed = problem.layout == "thd"
        groups = torch.tensor(list(accumulate([heads * length] * batch))) if packed else None
        part = hifloat8_scaling.quantize(
            tensor.flatten(0, 2 if packed else 1),
            target=target,
            rowwise=not colwise,
            colwise=colwise,
            group_list=groups,
        )
        data = part.colwise if colwise else part.rowwise
        assert data is not None
        scale = part.scale if packed else part.scale.view(batch, heads, 1, 1)
        encoded.append(Encoded(data.view(tensor.shape), part.decoded.view(tensor.shape), scale))
    return encoded
