"""A tensor that is added to the scores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    broadcast_mistakes,
    each,
)
from fmha_harness.attention.patterns import PATTERNS
from fmha_harness.attention.spelling import (
    Choice,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView

_FORMS = {"full": "bhqk", "heads": ".hqk", "keys": "b..k", "hiding": "bhqk"}
"""The axes along which each varies. Along the others it is expanded."""
_PATTERNS = {"band": "bhqk", "left_padding": "b.qk", "documents": "b.qk", "holes": "bhqk"}
"""These are masks, as models give them: 0 where a key is seen, and -inf elsewhere."""
_ALL = _FORMS | _PATTERNS
HIDING_FORMS = ("hiding", *_PATTERNS)
"""Those that hold -inf."""
_LARGEST_DISTINCT = 1 << 24


class Bias(Feature):
    name, stage, on_if_required = "bias", 23, True
    fields = (
        Field(76, "bias", Choice("bias_", **{form: f"-x-bias-{form.replace('_', '-')}" for form in _ALL})),
    )
    parameters = (
        Parameter(
            "bias",
            "Then `+ bias`: `[batch, heads, s_q, s_kv]` in q's type. It may have strides of 0, and hold -inf",
            spellings=("attn_bias",),
            axes="bhqk",
            padding=math.nan,
            may_be_expanded=True,
            neutral=0,
            gradient="dBias",
        ),
    )

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("bias", *("band", "left_padding", *_FORMS, "documents", "holes") if wide else _FORMS)

    def draw(self, draw: DrawView) -> Arguments:
        form, (batch, queries, keys) = draw.problem.case.bias or "full", draw.group
        whole = (batch, draw.problem.heads, queries, keys)
        axes = _ALL[form] if math.prod(whole) <= _LARGEST_DISTINCT else "b..k"
        b, h, q, k = size = tuple(
            length if axis != "." else min(length, 1) for length, axis in zip(whole, axes, strict=True)
        )
        bias = draw.normal(size, 2.0)
        if form == "hiding":  # single keys, whole rows, and the first tile of some rows
            rows = (*size[:3], 1)
            first_tile = (draw.indices(keys) < 64) & (keys > 64) & ~draw.coin(rows, 4)
            bias.masked_fill_(~draw.coin(size, 3) | ~draw.coin(rows, 8) | first_tile, -math.inf)
        elif form in _PATTERNS:
            bias *= (
                ~draw.coin(size, min(max(q * k // 2, 2), 1 << 15)) if form == "holes" else 0
            )  # a few finite entries too
            bias.abs_().masked_fill_(~PATTERNS[form]((b, h, q, k), draw), -math.inf)
        return {"bias": bias.expand(whole)}

    def score(self, scores: Tensor, tile: Tile) -> Tensor:
        return scores + tile["bias"].where(self.visible(tile), 0)

    def visible(self, tile: Tile) -> Tensor:
        return tile["bias"] != -math.inf

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        yield Mistake("bias_ignored", "the bias is not added", {"bias": None})
        factors = {
            ("bias_scaled", "the bias is added before the scale"): problem.scale,
            ("bias_in_base_2", "the bias is added to scores in base 2, without a factor log2(e)"): math.log(
                2
            ),
            ("bias_subtracted", "the bias is subtracted"): -1,
        }
        for (name, text), factor in factors.items():
            yield Mistake(name, text, partial(_times, factor), varied=("scale",))
        text = "every row uses the bias of row 0"
        yield Mistake(
            "bias_of_first_row", text, lambda a: {"bias": a["bias"][:, :, :1].expand(a["bias"].shape)}
        )
        if all(group.queries == group.keys for group in problem.groups):
            yield Mistake("bias_transposed", "the bias is transposed", lambda a: {"bias": a["bias"].mT})
        yield from broadcast_mistakes(self.parameters[0])


def _times(factor: float, given: Arguments) -> Arguments:
    bias = given["bias"].double()
    return {"bias": (bias * factor).where(bias != -math.inf, bias)}
