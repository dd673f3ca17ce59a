"""The longest lengths of a call, for a kernel that sizes its grid on the host."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Parameter,
)
from fmha_harness.attention.views import CallView


class MaxSeqlen(Feature):
    name, stage = "longest lengths", 54
    parameters = (
        Parameter(
            "max_seqlen_q", "An int: the most queries in a sequence", spellings=("max_query_len", "max_q_len")
        ),
        Parameter(
            "max_seqlen_kv", "Likewise for keys, new ones included", spellings=("max_seqlen_k", "max_kv_len")
        ),
    )

    def is_claimed(self, claims: Claims) -> bool:
        return any(parameter.name in claims.features for parameter in self.parameters)

    is_always_on = is_claimed

    def arrange(self, call: CallView) -> None:
        queries, keys = zip(*call.lengths, strict=True)
        call.arguments.update(max_seqlen_q=max(queries), max_seqlen_kv=max(keys))
