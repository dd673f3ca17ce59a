"""Wrong ways to find a head's data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from fmha_harness.attention.features import PARAMETERS
from fmha_harness.attention.parts import Parameter
from fmha_harness.diagnosis.formula import Formula, Given
from fmha_harness.diagnosis.formulas.features import with_arguments
from fmha_harness.oracle.problem import Problem


def formulas(problem: Problem) -> Iterator[Formula]:
    heads, kv_heads, group = range(problem.heads), problem.kv_heads, problem.heads // problem.kv_heads
    if 1 < kv_heads < len(heads):
        text = f"KV heads are cycled: head h reads KV head h % {kv_heads}, not h // {group}"
        cycled = head_map("kv_heads_cycled", text, [head % kv_heads for head in heads])
        yield replace(cycled, varied=("heads",))
        text = "the output's heads are ordered by group first, and by KV head within it"
        order = [head % kv_heads * group + head // kv_heads for head in heads]
        back = [order.index(head) for head in heads]
        yield from (_moved("heads_transposed", text, way) for way in (order, back))
    if kv_heads > 1:
        yield replace(
            head_map("first_kv_head_only", "every head reads KV head 0", [0] * len(heads)), rare=True
        )
    if group > 1:
        text = "every head of a group uses the Q of the group's first head"
        yield _moved("group_shares_q", text, [head // group * group for head in heads])
    for parameter in (p for feature in problem.features for p in feature.parameters if "h" in p.axes):
        yield from _of_parameter(parameter, heads, kv_heads)


def _of_parameter(parameter: Parameter, heads: range, kv_heads: int) -> Iterator[Formula]:
    name, group = parameter.name, len(heads) // kv_heads

    def alter(sources: list[int], given: Given) -> Given:
        tensor = given.batch.arguments[name]
        return with_arguments(given, {name: tensor[(slice(None),) * parameter.axes.index("h") + (sources,)]})

    for ending, words, sources in (
        ("of_first_head", "of head 0", [0 for _ in heads]),
        ("by_kv_head", "at the index of its KV head", [head // group for head in heads]),
        ("of_group", "of its group's first head", [head // group * group for head in heads]),
        ("within_group", "at its index within the group", [head % group for head in heads]),
        ("reversed", "in reverse order", list(reversed(heads))),
        ("shifted", "of the next head", [(head + 1) % len(heads) for head in heads]),
        ("shifted", "of the head before it", [(head - 1) % len(heads) for head in heads]),
    ):
        text = f"every head uses the `{name}` {words}"
        yield Formula(f"{name}_{ending}", text, partial(alter, sources), varied=("heads",), rare=True)


def head_map(name: str, text: str, sources: Sequence[int], tensors: str = "kv") -> Formula:
    """Query head h reads these tensors from KV head `sources[h]`."""

    def alter(given: Given) -> Given:
        problem, inputs, batch = given
        group = problem.heads // problem.kv_heads
        k, v = (
            tensor[:, list(sources)] if letter in tensors else tensor.repeat_interleave(group, 1)
            for letter, tensor in (("k", batch.k), ("v", batch.v))
        )
        own = {
            name: value.repeat_interleave(group, 1)
            for name, value in batch.arguments.items()
            if name in PARAMETERS and "g" in PARAMETERS[name].axes
        }
        spread = replace(batch, k=k, v=v, arguments={**batch.arguments, **own})
        return Given(replace(problem, kv_heads=problem.heads), inputs, spread)

    return Formula(name, text, alter)


def _moved(name: str, text: str, sources: list[int]) -> Formula:
    """Head h works on the Q, K and V of head `sources[h]`."""

    def alter(given: Given) -> Given:
        group = given.problem.heads // given.problem.kv_heads
        given = head_map("", "", [source // group for source in sources]).alter(given)
        return given._replace(batch=replace(given.batch, q=given.batch.q[:, sources]))

    return Formula(name, text, alter, varied=("heads",), rare=True)
