"""Arguments that have no meaning, for a kernel that says that it refuses them."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.paging import is_paged
from fmha_harness.attention.lengths import sequence_groups
from fmha_harness.attention.parts import (
    Field,
    Fields,
    Keyword,
    Setting,
    first_reason,
    shape,
    true_or_false,
)
from fmha_harness.attention.spelling import (
    Choice,
)
from fmha_harness.attention.views import CallView

_FLAWS = ("heads", "length", "page")


class BadArguments(Feature):
    name, stage, expects_error = "bad arguments", 70, True
    fields = (Field(87, "flaw", Choice("bad_", **{flaw: f"-x-bad-{flaw}" for flaw in _FLAWS})),)
    keywords = (
        Keyword(
            "validates",
            False,
            "It raises an exception for heads that the KV heads don't divide, a length past its cache, and a "
            "page past its pool. A crash or an answer fails",
            true_or_false,
        ),
    )

    def is_claimed(self, claims: Claims) -> bool:
        return bool(claims.declares("validates"))

    def is_always_on(self, claims: Claims) -> bool:
        return False

    def needs(self, case: Fields) -> list[str]:
        return []

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        kv_heads, paged = case.num_kv_heads or case.num_head, is_paged(case, claims)
        has_lengths = paged or case.cache_slack is not None
        return first_reason(
            (not self.is_claimed(claims), "it does not declare validates"),
            (
                case.flaw == "heads" and not 1 < kv_heads < case.num_head,
                "bad heads need several groups of heads",
            ),
            (case.flaw == "length" and not has_lengths, "a bad length needs a cache"),
            (case.flaw == "page" and not paged, "a bad page needs a paged cache"),
            (not all(all(group) for group in sequence_groups(case)), "an empty sequence would hide the flaw"),
            (case.dummies, "a dummy sequence would hide the flaw"),
            (case.backward or case.dropout_p, "bad arguments are tried on the forward pass"),
        )

    def specials(self, claims: Claims) -> list[Setting]:
        if not self.is_claimed(claims):
            return []
        settings: list[Setting] = [{"flaw": "heads", "num_head": 8, "num_kv_heads": 2}]
        if "paged" in claims.layouts:
            settings += [{"flaw": flaw, "layout": "paged_kv"} for flaw in ("length", "page")]
        elif "kv_lens" in claims.features:
            settings.append({"flaw": "length", "cache_slack": 0})
        return [shape(queries, 70, 3) | setting for queries in (1, 33) for setting in settings]

    def arrange(self, call: CallView) -> None:
        flaw, given = call.problem.case.flaw, call.arguments
        if flaw == "heads":
            axis, heads = 2 if call.q_layout == "bshd" else 1, call.problem.heads - 1
            given.update(
                {
                    name: given[name].narrow(axis, 0, heads).contiguous()
                    for name in ("q", "out")
                    if name in given
                }
            )
            given["flaw"] = f"{call.problem.kv_heads} KV heads don't divide {heads} heads"
        elif flaw == "length":
            call.give_integers("kv_lens", [*given["kv_lens"][:-1].tolist(), call.capacity + 1])
            given["flaw"] = f"the last length is {call.capacity + 1}, and the cache holds {call.capacity}"
        else:
            table = given["block_table"].clone()
            table[-1, 0] = len(given["k"])
            call.give_integers("block_table", table)
            given["flaw"] = f"the last sequence has page {len(given['k'])} of a pool of {len(given['k'])}"
