"""Arguments with a case's shapes and types but no values, to ask a kernel quickly whether it takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, islice
from typing import Any

import torch

from fmha_harness.attention.features.max_seqlen import MaxSeqlen
from fmha_harness.attention.features.padded_cache import padded_capacity
from fmha_harness.attention.formats import is_quantized
from fmha_harness.attention.lengths import Group
from fmha_harness.oracle.call import Call
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.problem import Problem

_MOST_CALLS = 6
"""Of a ragged batch that comes as one call for each length."""


def blank_calls(problem: Problem) -> Iterator[dict[str, Any]]:
    """Features with tensors of an unusual form get their real arguments, which take longer to make."""
    with_out = "out" in problem.claims.required
    if (
        is_quantized(problem.case)
        or problem.case.dummies
        or not all(
            all(p.axes in ("", "h", "bhqk") for p in feature.parameters)
            and (not feature.overrides("arrange") or isinstance(feature, MaxSeqlen))
            for feature in problem.features
        )
    ):
        inputs = draw_inputs(problem, all_probes()["noise"])
        batches = inputs.batches if problem.is_one_call else inputs.batches[:1]
        yield Call(problem, inputs, batches, with_out=with_out).arguments
        return
    parts = [problem.groups] if problem.is_one_call else [[group] for group in dict.fromkeys(problem.groups)]
    for groups in islice(parts, _MOST_CALLS):
        arguments = _arguments(problem, groups)
        q = arguments["q"]
        yield arguments | ({"out": q.new_empty((*q.shape[:-1], problem.dv))} if with_out else {})


def _arguments(problem: Problem, groups: Sequence[Group]) -> dict[str, Any]:
    empty = partial(torch.empty, device=problem.device, dtype=problem.format.dtype)
    integers = partial(torch.tensor, device=problem.device, dtype=torch.int32)
    q_lens, kv_lens = ([group[side] for group in groups for _ in range(group.sequences)] for side in (1, 2))
    batch, queries, keys = len(q_lens), max(q_lens), max(kv_lens)
    given: dict[str, Any] = {**problem.arguments, "max_seqlen_q": queries, "max_seqlen_kv": keys}

    def leading(layout: str, lengths: list[int], longest: int, heads: int) -> tuple[int, ...]:
        return {"thd": (sum(lengths), heads), "bshd": (batch, longest, heads)}.get(
            layout, (batch, heads, longest)
        )

    if any(feature.overrides("cache") for feature in problem.features):
        given["kv_lens"] = integers(kv_lens)
        keys = keys if problem.layout == "paged" else padded_capacity(problem.case, keys)
    of_keys = leading(problem.layout, kv_lens, keys, problem.kv_heads)
    if problem.layout == "paged":
        pages = max(-(-keys // problem.page_size), 1)
        of_keys = (pages, problem.page_size, problem.kv_heads)
        given["block_table"] = integers(range(pages)).repeat(batch, 1)
    for name, layout, lengths in (("q", problem.q_layout, q_lens), ("kv", problem.layout, kv_lens)):
        if layout == "thd":
            given[f"cu_seqlens_{name}"] = integers([0, *accumulate(lengths)])
    for parameter in (p for feature in problem.features for p in feature.parameters if p.axes):
        shape = (problem.heads,) if parameter.axes == "h" else (batch, problem.heads, queries, keys)
        dtype = torch.float32 if parameter.axes == "h" else problem.format.dtype
        given[parameter.name] = empty(shape, dtype=torch.bool if parameter.neutral is True else dtype)
    return given | {
        "q": empty((*leading(problem.q_layout, q_lens, queries, problem.heads), problem.d)),
        "k": empty((*of_keys, problem.d)),
        "v": empty((*of_keys, problem.dv)),
    }
