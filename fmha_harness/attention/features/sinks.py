"""Attention sinks: for each head, one more logit in the softmax, which has no value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.formats import is_quantized
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    each,
)
from fmha_harness.attention.spelling import (
    Switch,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView


class Sinks(Feature):
    name, stage = "sinks", 40
    fields = (Field(27, "sinks", Switch("-use-attention-sinks", "sinks"), False),)
    parameters = (
        Parameter(
            "sinks",
            "fp32, `[heads]`: one more logit in the denominator, not "
            "scaled, with no value. The LSE includes it",
            spellings=("s_aux", "attention_sinks", "learnable_sink", "attn_sink"),
            axes="h",
            neutral=0,
            gradient="dSinks",
        ),
    )

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("sinks", True)

    def draw(self, draw: DrawView) -> Arguments:
        """From a small share of the denominator to most of it."""
        keys = max(group.keys for group in draw.problem.groups)
        low, high = -2.0, 2 + math.log(keys + 1)
        if draw.probe.keeps_scores_small and is_quantized(draw.problem.case):
            low, high = -5.0, -2.0  # beside a higher sink, the keys' weights may be too small for 8 bits
        return {"sinks": draw.rounded(draw.uniform((draw.problem.heads,), low, high))}

    def extra_logit(self, tile: Tile) -> Tensor:
        return tile["sinks"]

    def clusters_weights(self, arguments: Arguments) -> bool:
        return True

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        yield Mistake("sink_ignored", "the sink is not applied", {"sinks": None})
        scaled = partial(_changed, problem.scale, 0.0)
        yield Mistake("sink_scaled", "the sink is multiplied by the scale", scaled, varied=("scale",))
        text = "the sink meets scores in base 2, without a factor log2(e) of its own"
        yield Mistake("sink_in_base_2", text, partial(_changed, math.log(2), 0.0))
        yield Mistake("sink_negated", "the sink has the wrong sign", partial(_changed, -1.0, 0.0))

        def less_top(block: Any) -> tuple[Tensor, Tensor]:
            tops = block.scores.where(block.visible, -math.inf).cummax(-1).values[..., -1:]
            return block.scores - tops.nan_to_num(neginf=0.0), block.visible

        text = "exp(sink) is added to the sum without subtracting the row's maximum"
        yield Mistake("sink_without_max", text, reweigh=less_top)
        for times in range(2, 17):
            text = f"the sink is counted {times} times, as when each split of the keys adds it"
            yield Mistake("sink_repeated", text, partial(_changed, 1.0, math.log(times)))
        yield Mistake("lse_without_sink", "the LSE leaves the sink out", lse=_of_keys_alone)


def _changed(factor: float, offset: float, given: Arguments) -> Arguments:
    return {"sinks": given["sinks"] * factor + offset}


def _of_keys_alone(block: Any) -> Tensor:
    return block.scores.where(block.visible, -math.inf).logsumexp(-1, keepdim=True)
