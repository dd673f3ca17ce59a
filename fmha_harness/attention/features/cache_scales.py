"""How many scales a quantized cache has."""

from __future__ import annotations

from fmha_harness.attention.caches import cache_limits
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.formats import is_quantized
from fmha_harness.attention.parts import Fields, Keyword, first_reason, one_of, true_or_false
from fmha_harness.attention.precision.recipes import PER_TENSOR

KV_SCALES = {
    "tensor": "one number",
    "head": "[kv_heads]",
    "batch_head": "[batch, kv_heads]",
    "token": "shaped as the cache without its last axis",
}


def kv_scales(case: Fields, claims: Claims) -> str | None:
    """None where the cache has no such scales, or a quantizer has its own."""
    cache = cache_limits(case, claims)
    if not (cache and cache.has_scale and (case.quantizer or "current") in PER_TENSOR):
        return None
    return str(claims.declares("kv_scales") or "tensor")


class CacheScales(Feature):
    name, stage = "cache scales", 56
    keywords = (
        Keyword(
            "kv_scales",
            "tensor",
            '`k_scale` and `v_scale` are floats. With `"head"` they are fp32 `[kv_heads]`, with '
            '`"batch_head"` `[batch, kv_heads]`, with `"token"` shaped as the cache without its last axis',
            one_of(*KV_SCALES),
        ),
        Keyword("always_quantized", False, "It takes no cache in q's own type", true_or_false),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        scales, appends = kv_scales(case, claims), case.append or "k_new" in claims.required
        needs_tensors = claims.declares("kv_scales") and "k_scale" in claims.required
        is_needed = claims.declares("always_quantized") or needs_tensors
        return first_reason(
            (is_needed and not is_quantized(case), "it takes only a quantized cache"),
            (
                scales == "batch_head" and case.shared_prefix,
                "sequences with scales of their own can't share pages",
            ),
            (
                scales == "token" and appends and not case.kv_precision,
                "beside an 8-bit Q the new keys are codes, so an append has no scales to write",
            ),
        )
