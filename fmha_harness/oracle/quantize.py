"""Quantizes a probe's values as the case says. The reference then works from the decoded ones."""

from __future__ import annotations

import random
from collections.abc import Sequence

from torch import Tensor

from fmha_harness.attention.format import Encoded, Format
from fmha_harness.attention.formats import input_format, kv_format
from fmha_harness.attention.precision import quantizers
from fmha_harness.attention.precision.recipes import PER_TENSOR, find_recipe
from fmha_harness.oracle.problem import Problem

GAINS = (0.3, 1 / 0.3, 0.83)
"""For Q, K and V. They leave the scores alone, and keep the three scales apart."""
_EARLIER_STEPS = 4


def scale_block(problem: Problem) -> int | None:
    blocks = {"blockwise": quantizers.BLOCKWISE_BLOCK, "mxfp8": quantizers.MX_BLOCK}
    return blocks.get((problem.case.quantizer or "").removesuffix("_ocp"))


def quantize(problem: Problem, qkv: Sequence[Sequence[Tensor]], seed: int) -> list[list[Encoded]]:
    """For each of Q, K and V, the encoding of each batch."""
    case, encoded, taken = problem.case, [], [1.0]
    formats = (input_format(case.precision), kv_format(case), kv_format(case))
    for name, format, tensors in zip("qkv", formats, qkv, strict=True):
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
            encoded.append(
                [format.quantize(tensor, case.quantizer or "", problem.layout) for tensor in tensors]
            )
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
