"""What a row that sees no key must hold."""

from __future__ import annotations

from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.lengths import has_more_queries, sequence_groups
from fmha_harness.attention.parts import (
    Fields,
    Keyword,
    one_of,
)
from fmha_harness.attention.views import TrialView


class UndefinedRows(Feature):
    name, stage = "undefined empty rows", 63
    keywords = (
        Keyword(
            "empty_rows",
            "zeros",
            'With `"undefined"`, rows that see no key are not compared',
            one_of("zeros", "undefined"),
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        from fmha_harness.attention.features import in_force  # which is made from this file

        groups = [group for group in sequence_groups(case) if group.queries]
        blind = [not group.keys for group in groups]
        in_one_call = bool({"thd", "paged"}.intersection(claims.layouts)) or "kv_lens" in claims.required
        if all(blind) or (any(blind) and not in_one_call):
            return "it leaves empty rows undefined, and a call would have no others"
        if case.backward:
            features = in_force(case, claims)
            hidden = has_more_queries(case) and any(feature.overrides("span") for feature in features)
            if any(blind) or hidden or any(feature.overrides("visible") for feature in features):
                return "it leaves empty rows undefined, and so the gradients of a case that may have some"
        return None

    def review(self, outputs: list[Any], trial: TrialView) -> list[Any]:
        return [
            output.with_empty_rows(empty) for output, empty in zip(outputs, trial.empty_rows(), strict=True)
        ]
