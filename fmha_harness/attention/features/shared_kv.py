"""V is the start of K, as in absorbed MLA."""

from __future__ import annotations

from collections.abc import Callable

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Arguments,
    Fields,
    Keyword,
    first_reason,
    true_or_false,
)
from fmha_harness.attention.views import CallView, DrawView, Values


class SharedKv(Feature):
    name, stage = "shared K and V", 55
    keywords = (
        Keyword(
            "shared_kv",
            False,
            "`v` is a view of the first `dv` channels of `k`, as in absorbed MLA. V has the scales of K",
            true_or_false,
        ),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"channels_of_k_alone": case.head_dim - (case.head_dim_v or case.head_dim)}

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            ((case.head_dim_v or 0) > case.head_dim, "V is a part of K, so dv can't be above d"),
            (case.backward or case.dropout_p, "the oracle does not train on a shared K and V"),
            (case.rotary or "rotary_cos" in claims.required, "rotating the start of K would rotate V"),
        )

    def draw_values(self, draw: DrawView, build: Callable[[DrawView], Values]) -> Values:
        """A probe that needs its own V gets it, and makes its scores with the channels that V leaves."""
        dv, own = draw.problem.dv, draw.arguments["channels_of_k_alone"]
        if not draw.probe.exact_q:
            values = build(draw)
            spoilt = values.nan_at[1] if values.nan_at[2] is None else values.nan_at[1] | values.nan_at[2]
            return values._replace(
                v=values.k[..., :dv], nan_at=(values.nan_at[0], spoilt, spoilt), correlated=True
            )
        values = build(draw.narrowed(max(own, 1)))
        q, k = (draw.zeros((*x.shape[:3], dv + own)) for x in (values.q, values.k))
        k[..., :dv] = values.v
        if own:
            q[..., dv:], k[..., dv:] = values.q, values.k
        return Values(q, k, values.v)

    def clusters_weights(self, arguments: Arguments) -> bool:
        return bool(arguments["channels_of_k_alone"] < 16)

    def arrange(self, call: CallView) -> None:
        if "k_new" in call.arguments:
            call.give_view("v_new", call.arguments["k_new"][..., : call.problem.dv])
