"""Wrong ways to decode a quantized cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.attention.cache_format import Stored
from fmha_harness.diagnosis.formula import Formula, Given
from fmha_harness.oracle.problem import Problem

Misreading = Callable[[Given, int], Tensor]
"""What the kernel makes of K (1) or V (2)."""

_TENSORS = {"`k_scale` and `v_scale`": (1, 2), "`k_scale`": (1,), "`v_scale`": (2,)}


def formulas(problem: Problem) -> Iterator[Formula]:
    if not (format := problem.cache_format):
        return
    for words, tensors in _TENSORS.items() if problem.kv_scales else ():
        for name, text, scale in _of_scales(problem, words):
            yield Formula(name, text, partial(_misread, tensors, partial(_rescaled, scale)), form=tensors)
    if problem.kv_scales:
        swapped = partial(_rescaled, lambda given, which: given.batch.scales[3 - which])
        yield Formula(
            "scales_swapped", "`k_scale` and `v_scale` are swapped", partial(_misread, (1, 2), swapped)
        )
    sample = format.store(torch.zeros(1, problem.d)).data
    if sample.dtype == torch.uint8 and sample.shape[-1] * 2 == problem.d:
        text = "the two codes of a byte are swapped: the even channel is in the low bits"
        yield Formula("nibbles_swapped", text, partial(_misread, (1, 2), _nibbles_swapped))


def _of_scales(
    problem: Problem, words: str
) -> Iterator[tuple[str, str, Callable[[Given, int], Tensor | float]]]:
    yield "scale_ignored", f"the cache is decoded without {words}", lambda given, which: 1.0
    yield (
        "scale_inverted",
        f"the cache is divided by {words}",
        lambda given, which: 1 / given.batch.scales[which],
    )
    if problem.kv_scales != "tensor" and problem.kv_heads > 1:
        yield "scale_of_first_head", f"every head uses head 0's {words}", _of_first_head
    if problem.kv_scales == "batch_head":
        yield "scale_of_first_sequence", f"every sequence uses sequence 0's {words}", _of_first_sequence


def _of_first_head(given: Given, which: int) -> Tensor:
    return torch.as_tensor(given.batch.scales[which])[:, :1]


def _of_first_sequence(given: Given, which: int) -> Tensor:
    return torch.as_tensor(given.inputs.batches[0].scales[which])[:1]


def _misread(tensors: tuple[int, ...], misreading: Misreading, given: Given) -> Given:
    k, v = (
        misreading(given, at) if at in tensors else x for at, x in ((1, given.batch.k), (2, given.batch.v))
    )
    return given._replace(batch=replace(given.batch, k=k, v=v))


def _right(given: Given, which: int) -> Tensor:
    return given.batch.k if which == 1 else given.batch.v


def _rescaled(scale: Callable[[Given, int], Tensor | float], given: Given, which: int) -> Tensor:
    return _right(given, which) * (scale(given, which) / given.batch.scales[which])


def _nibbles_swapped(given: Given, which: int) -> Tensor:
    batch, format = given.batch, given.problem.cache_format
    assert format
    codes = batch.fed[which]
    values: Tensor = format.load(Stored(codes << 4 | codes >> 4, batch.block_scales[which]))
    return values * batch.scales[which]
