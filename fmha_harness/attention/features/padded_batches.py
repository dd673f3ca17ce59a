"""Dummy sequences at the end of a batch, which bring it to the size that a CUDA graph was captured for."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.paging import is_paged
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Keyword,
    Setting,
    each,
    first_reason,
    size_of,
    true_or_false,
)
from fmha_harness.attention.precision.recipes import PER_TENSOR
from fmha_harness.attention.spelling import Integer


class PaddedBatches(Feature):
    name, stage = "dummy sequences", 57
    fields = (Field(91, "dummies", Integer("-x-dummies", "dummies")),)
    keywords = (
        Keyword(
            "padded_batches",
            False,
            "A batch may end in dummy sequences: length 0, slot -1, and NaN in their rows of q, `k_new` and "
            "`v_new`. Their outputs are not compared, and they may change nothing else",
            true_or_false,
        ),
    )
    sizes = (size_of("dummies"),)

    def is_claimed(self, claims: Claims) -> bool:
        return bool(claims.declares("padded_batches"))

    def is_always_on(self, claims: Claims) -> bool:
        return False

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"dummy_sequences": case.dummies}

    def needs(self, case: Fields) -> list[str]:
        return []

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        appends = case.append or "k_new" in claims.required
        is_cached = is_paged(case, claims) or case.cache_slack is not None or "kv_lens" in claims.required
        is_packed = claims.layouts == ("thd",) or (
            is_paged(case, claims) and "cu_seqlens_q" in claims.features
        )
        return first_reason(
            (not self.is_claimed(claims), "it does not declare padded_batches"),
            (not (is_cached or appends or is_packed), "without lengths, nothing marks a sequence as a dummy"),
            (
                appends and not is_packed and "slot_mapping" not in claims.features,
                "without slot_mapping, a dummy sequence would append its keys like any other",
            ),
            (
                case.quantizer not in (None, *PER_TENSOR),
                f"{case.quantizer} has no scales for dummy sequences",
            ),
            (case.backward or case.dropout_p, "dummy sequences are tried on the forward pass"),
        )

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("dummies", 1, 3, 20)
