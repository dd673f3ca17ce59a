"""The format of a case's cache, which may be one that the kernel's author defined."""

from __future__ import annotations

from fmha_harness.attention.cache_format import OWN, CacheFormat, CacheLimits
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.formats import CACHE_FORMATS, cache_name
from fmha_harness.attention.parts import Fields


def known_formats(claims: Claims) -> dict[str, CacheFormat]:
    """Ours and the user's own, by their names in a case. The latter are only in the kernel's process."""
    return CACHE_FORMATS | {OWN + format.name: format for format in claims.objects.get("kv_precisions", ())}


def cache_format(case: Fields, claims: Claims) -> CacheFormat | None:
    """None where K and V are not quantized."""
    return known_formats(claims).get(cache_name(case))


def cache_limits(case: Fields, claims: Claims) -> CacheLimits | None:
    if format := CACHE_FORMATS.get(cache_name(case)):
        return format.limits
    return next((CacheLimits(*own) for own in claims.own_formats if OWN + own[0] == case.kv_precision), None)
