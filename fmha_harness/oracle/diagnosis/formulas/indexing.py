"""Wrong ways to find a head's, a sequence's or a channel's data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.oracle.diagnosis.formula import Formula, Given
from fmha_harness.oracle.diagnosis.variations import BATCH, HEADS
from fmha_harness.oracle.problem import Problem


def formulas(problem: Problem) -> Iterator[Formula]:
    heads, kv_heads, d, dv = problem.heads, problem.kv_heads, problem.d, problem.dv
    if 1 < kv_heads < heads:
        text = f"KV heads are cycled: head h reads KV head h % {kv_heads}, not h // {heads // kv_heads}"
        cycled = head_map("kv_heads_cycled", text, [head % kv_heads for head in range(heads)])
        yield replace(cycled, varied=(HEADS,))
    if any(group.sequences > 1 for group in problem.groups):
        for names in ("v", "k", "q", "kv"):
            text = f"every sequence reads the {' and '.join(names.upper())} of sequence 0"
            shared = _changed("batch_shared", text, names, lambda tensor: tensor[:1].expand(tensor.shape))
            yield replace(shared, varied=(BATCH,))
    for name, what, tensor, size in (
        ("channels_dropped", "Q and K", "q", d),
        ("channels_zero", "the output", "v", dv),
    ):
        counts = {size - 1, *(size // step * step for step in (8, 16, 32, 64)), 32, 64, 128, 256}
        for count in sorted(count for count in counts if 0 < count < size):
            span = (
                f"channels {count} to {size - 1} of {what} are"
                if count < size - 1
                else f"the last channel of {what} is"
            )
            yield _changed(name, f"{span} left out", tensor, partial(_first_channels, count))
    yield _changed(
        "scores_zero", "all scores are 0, as if no channel of Q and K were read", "q", torch.zeros_like
    )
    for shift in {(d - dv) % dv, (dv - d) % dv, 1 % dv, dv - 1} - {0}:
        text = f"the output's channels are rotated by {shift}"
        yield _changed("channels_rotated", text, "v", partial(torch.roll, shifts=shift, dims=-1))


def head_map(name: str, text: str, sources: Sequence[int]) -> Formula:
    """Query head h reads KV head `sources[h]`."""

    def alter(given: Given) -> Given:
        problem, inputs, batch = given
        spread = replace(batch, k=batch.k[:, list(sources)], v=batch.v[:, list(sources)])
        group = problem.heads // problem.kv_heads
        own = {
            name: value.repeat_interleave(group, 1)
            for name, value in batch.arguments.items()
            if name in PARAMETERS and "g" in PARAMETERS[name].axes
        }
        spread = replace(spread, arguments={**batch.arguments, **own})
        return Given(replace(problem, kv_heads=problem.heads), inputs, spread)

    return Formula(name, text, alter)


def _changed(name: str, text: str, tensors: str, change: Callable[[Tensor], Tensor]) -> Formula:
    def alter(given: Given) -> Given:
        q, k, v = (change(t) if n in tensors else t for n in "qkv" for t in [getattr(given.batch, n)])
        return given._replace(batch=replace(given.batch, q=q, k=k, v=v))

    return Formula(name, text, alter)


def _first_channels(count: int, tensor: Tensor) -> Tensor:
    return tensor * (torch.arange(tensor.shape[-1], device=tensor.device) < count)
