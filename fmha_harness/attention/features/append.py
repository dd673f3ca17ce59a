"""The kernel writes the queries' own keys and values into the cache, and attends to them with the rest."""

from __future__ import annotations

from collections.abc import Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.padded_cache import cache_refusal, padded_cache
from fmha_harness.attention.features.paging import is_paged
from fmha_harness.attention.formats import is_quantized
from fmha_harness.attention.lengths import has_more_queries
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    each,
    first_reason,
)
from fmha_harness.attention.spelling import (
    Switch,
)
from fmha_harness.attention.views import Cache, CallView, ProblemView


class Append(Feature):
    name, stage, on_if_required = "append", 53, True
    fields = (Field(85, "append", Switch("-x-append", "append"), False),)
    parameters = (
        Parameter(
            "k_new",
            "`[batch, kv_heads, s_q, dim]`, laid out as `q` is. The kernel "
            "writes it into `k` from `kv_lens[b]` on, so "
            "`s_kv = kv_lens[b] + s_q`, and leaves `kv_lens` as it is. "
            "All of the cache is checked afterwards",
            beside=("v_new", "kv_lens"),
        ),
        Parameter("v_new", "Likewise for `v`", beside=("k_new", "kv_lens")),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        """Each call has tensors in place of these."""
        return {"k_new": True, "v_new": True}

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            (has_more_queries(case), "each query appends a key, so there are no fewer keys than queries"),
            (is_quantized(case), "the oracle does not append to a quantized cache"),
        ) or (None if is_paged(case, claims) else cache_refusal(case, claims))

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("append", True)

    def cache(self, call: CallView) -> Cache:
        """Unless it is paged."""
        return padded_cache(call)

    def arrange(self, call: CallView) -> None:
        for name, which in (("k_new", 1), ("v_new", 2)):
            call.give_rows(name, [b.fed[which][:, :, b.group.keys - b.group.queries :] for b in call.batches])
        call.give_integers("kv_lens", [keys - queries for queries, keys in call.lengths])
        call.leave_last_keys_to_kernel()

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        text = "the new keys are not attended to"
        yield Mistake("new_keys_unseen", text, instead={"visible": lambda tile: tile.key < tile.offset})
