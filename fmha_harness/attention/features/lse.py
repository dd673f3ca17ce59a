"""The log-sum-exp of each row, returned beside the output."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    each,
)
from fmha_harness.attention.spelling import (
    Switch,
)
from fmha_harness.attention.views import ProblemView


class Lse(Feature):
    name, stage = "LSE", 41
    fields = (Field(28, "save_softmax", Switch("-save-softmax", "stats"), False),)
    parameters = (
        Parameter(
            "return_lse",
            "Return `(out, lse)`: fp32 `[batch, heads, s_q]`, natural log; `-inf` for an empty row",
            off=False,
            spellings=("return_softmax_lse",),
        ),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"return_lse": True}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("save_softmax", True)

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        text = "the LSE is in base 2, not a natural log"
        yield Mistake("lse_in_base_2", text, lse=lambda block: block.lse / math.log(2))
        yield Mistake("lse_negated", "the LSE has the wrong sign", lse=lambda block: -block.lse)
        yield Mistake("lse_without_max", "the row's maximum is not added back to the LSE", lse=_without_max)

        def of_parts(top: float, total: float) -> Any:
            """With these factors on the row's maximum and on the log of its sum."""

            def lse(block: Any) -> Tensor:
                log_sum = _without_max(block)
                return ((block.lse - log_sum) * top + log_sum * total).where(log_sum > -math.inf, block.lse)

            return lse

        yield Mistake("lse_is_max", "the LSE is the row's maximum alone", lse=of_parts(1, 0))
        text = "the LSE mixes bases: one of the maximum and the log of the sum is in base 2"
        yield Mistake("lse_mixes_bases", text, lse=of_parts(1, 1 / math.log(2)))
        yield Mistake("lse_mixes_bases", text, lse=of_parts(1 / math.log(2), 1))
        if problem.scale:
            text = "the maximum in the LSE is that of the scores before the scale"
            yield Mistake("lse_max_unscaled", text, lse=of_parts(1 / problem.scale, 1))

        def emptied(value: float) -> Any:
            return lambda block: block.lse.where(block.lse > -math.inf, value)

        for value in (math.inf, 0.0):
            text = f"the LSE of a row that sees no key is {value:g}, not minus infinity"
            yield Mistake("empty_lse", text, lse=emptied(value))


def _without_max(block: Any) -> Tensor:
    if not block.weights.shape[-1]:
        return block.lse
    top = block.weights.amax(-1, keepdim=True).maximum(block.extra_weight)
    return (-top.log()).where(top > 0, -math.inf)
