"""Scores pressed into (-softcap, softcap) by tanh."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.formats import FP32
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
    Real,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import ProblemView, ScoreError

_EXP_OVERFLOW = math.log(FP32.largest)


class Softcap(Feature):
    name, stage = "softcap", 21
    fields = (Field(26, "softcap", Real("-softcapping-scale-bmm1", "softcap", least=0)),)
    parameters = (
        Parameter(
            "softcap",
            "Then `softcap * tanh(score / softcap)`",
            spellings=("logits_soft_cap", "logit_cap", "soft_cap", "logit_softcap", "attn_logits_soft_cap"),
        ),
    )

    def is_on(self, case: Fields) -> bool:
        return bool(case.softcap)

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"softcap": case.softcap}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("softcap", 1.0, 30.0)

    def score(self, scores: Tensor, tile: Tile) -> Tensor:
        return tile["softcap"] * (scores / tile["softcap"]).tanh()

    def widen(self, error: ScoreError, before: Tensor, tile: Tile) -> None:
        cap = tile["softcap"]
        error.unshare()
        nearest = before.abs().addcmul_(error.own, -error.reach).clamp_(min=0).div_(cap)
        error.own *= 1 - nearest.tanh_().square_()
        error.own += 4 * FP32.roundoff * cap  # fp32 kernels build tanh from exp, whose error is absolute
        if error.tanh_roundoff:
            error.own += error.tanh_roundoff * self.score(before, tile).abs_()

    def curvature(self, arguments: Arguments) -> float:
        return 2 / float(arguments["softcap"])

    def clusters_weights(self, arguments: Arguments) -> bool:
        return bool(arguments["softcap"] < 5)

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        yield Mistake("softcap_ignored", "the softcap is not applied", {"softcap": None})
        if early := abs(problem.arguments["softcap"] * problem.scale):
            text = "the softcap is applied before the scale"
            yield Mistake("softcap_before_scale", text, {"softcap": early}, varied=("scale",))
        cap = problem.arguments["softcap"]
        for name, text, score in (
            ("softcap_clamps", "the scores are clamped, with no tanh", lambda s, _: s.clamp(-cap, cap)),
            (
                "softcap_not_multiplied",
                "tanh is not multiplied by the softcap",
                lambda s, _: (s / cap).tanh(),
            ),
            ("softcap_not_divided", "the scores are not divided by the softcap", lambda s, _: cap * s.tanh()),
        ):
            yield Mistake(name, text, instead={"score": score})
        text = "the softcap is applied to scores in base 2, without a factor log2(e) of its own"
        yield Mistake("softcap_in_base_2", text, {"softcap": cap * math.log(2)})
        text = "the softcap is applied twice"
        yield Mistake("softcap_twice", text, instead={"score": lambda s, t: self.score(self.score(s, t), t)})
        text = "the softcap is applied after the mask, so hidden keys come back with a score of -softcap"
        yield Mistake("softcap_after_mask", text, reweigh=_after_mask)
        for other in problem.features:
            if other.stage > self.stage and other.overrides("score"):
                text = f"the softcap is applied after {other.name}, not before"
                yield Mistake(
                    f"softcap_after_{other.name.lower()}", text, instead={"stage": other.stage + 0.5}
                )
        text = "the softcap gives NaN where exp(2 * score / softcap) overflows"
        yield Mistake("tanh_overflows", text, spoils=_overflows, control=self.off)


def _after_mask(block: Any) -> tuple[Tensor, Tensor]:
    return block.tile.scored(block.raw.where(block.visible, -math.inf)), block.visible | True


def _overflows(block: Any) -> tuple[Tensor, Tensor]:
    exponent = 2 * block.raw / block.tile["softcap"] / _EXP_OVERFLOW
    return ((exponent > 1.05) & block.visible).any(-1), (exponent.abs() > 1 / 1.05).any(-1)
