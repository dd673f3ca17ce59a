"""The kernel writes the queries' own keys and values into the cache, and attends to them with the rest."""

from __future__ import annotations

from collections.abc import Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.padded_cache import cache_refusal, padded_cache
from fmha_harness.attention.features.paging import is_paged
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
from fmha_harness.attention.views import Cache, CallView, ProblemView, TrialView


class Append(Feature):
    name, stage, on_if_required = "append", 53, True
    fields = (Field(85, "append", Switch("-x-append", "append"), False),)
    parameters = (
        Parameter(
            "k_new",
            "`[batch, kv_heads, s_q, dim]`, laid out as `q` is. The kernel "
            "writes it into `k` from `kv_lens[b]` on, so "
            "`s_kv = kv_lens[b] + s_q`, and leaves `kv_lens` as it is. "
            "All of the cache is checked afterwards. It is in q's type, even for a quantized cache",
            beside=("v_new", "kv_lens"),
        ),
        Parameter("v_new", "Likewise for `v`", beside=("k_new", "kv_lens")),
        Parameter(
            "slot_mapping",
            "int64, flat, one for each row of `k_new`: it goes to page `slot // page_size`, row "
            "`slot % page_size`, and -1 writes nothing. With it, `kv_lens` already counts the new keys",
            beside=("k_new", "v_new", "kv_lens"),
        ),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        """Each call has tensors in place of these."""
        return {"k_new": True, "v_new": True} | ({"quantizes": True} if case.kv_precision else {})

    def needs(self, case: Fields) -> list[str]:
        return ["k_new", "v_new"]

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            (has_more_queries(case), "each query appends a key, so there are no fewer keys than queries"),
            (
                case.kv_precision and case.probe == "extremes",
                "an append may put a floor under its scales, which such values are below",
            ),
        ) or (None if is_paged(case, claims) else cache_refusal(case, claims))

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("append", True)

    def cache(self, call: CallView) -> Cache:
        """Unless it is paged."""
        return padded_cache(call)

    def arrange(self, call: CallView) -> None:
        for name, rows in zip(
            ("k_new", "v_new"), zip(*(b.new_rows() for b in call.batches), strict=True), strict=True
        ):
            call.give_rows(name, rows)
        if "slot_mapping" in call.problem.claims.features:
            call.give("slot_mapping", call.new_slots())
        else:
            call.give_integers("kv_lens", [keys - queries for queries, keys in call.lengths])

    def operand_roundings(self, arguments: Arguments) -> int:
        """A rotated key is a little off the value that its code stands for."""
        return int("quantizes" in arguments and "rotary_cos" in arguments)

    def verify(self, trial: TrialView) -> None:
        if trial.problem.case.kv_precision:
            trial.append_any_values()

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        text = "the new keys are not attended to"
        yield Mistake("new_keys_unseen", text, instead={"visible": lambda tile: tile.key < tile.offset})
