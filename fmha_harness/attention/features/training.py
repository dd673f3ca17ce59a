"""Gradients, and dropout on the weights."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.formats import is_quantized
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Keyword,
    Parameter,
    Setting,
    each,
    first_reason,
    true_or_false,
)
from fmha_harness.attention.spelling import (
    Real,
    Switch,
)


class Gradients(Feature):
    name, stage = "gradients", 42
    fields = (Field(71, "backward", Switch("-x-backward", "backward"), False),)
    keywords = (
        Keyword(
            "differentiable_lse", True, "A returned LSE that requires a gradient is sent one", true_or_false
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            (not claims.differentiable, "it declares that it has no gradients"),
            (is_quantized(case), "quantized inputs have no gradients"),
        )


def _below_one(case: Fields) -> str | None:
    return f"dropout_p={case.dropout_p} must be below 1" if (case.dropout_p or 0) >= 1 else None


class Dropout(Feature):
    name, stage = "dropout", 43
    fields = (Field(72, "dropout_p", Real("-x-dropout", "drop", least=0), check=_below_one),)
    parameters = (
        Parameter("dropout_p", "The share of the weights to drop; the rest are scaled up", off=0.0),
        Parameter("dropout_seed", "An int that fixes the mask. Without it, torch's generator must", off=0),
    )

    def is_on(self, case: Fields) -> bool:
        return bool(case.dropout_p)

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"dropout_p": case.dropout_p}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        """Reading the mask takes a call for every dv keys, so these are for short cases."""
        return each("dropout_p", 0.1, 0.5, 0.25)

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            (is_quantized(case), "the oracle has no dropout for quantized inputs"),
            (case.probe == "nan_query", "dropout may or may not remove a NaN weight"),
        )
