"""K and V with the same room for each sequence, of which `kv_lens` says how much is in use."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Field,
    Fields,
    Keyword,
    Parameter,
    Setting,
    each,
    first_reason,
    size_of,
    true_or_false,
)
from fmha_harness.attention.precision.recipes import PER_TENSOR
from fmha_harness.attention.spelling import (
    Integer,
)
from fmha_harness.attention.views import Cache, CallView

_USUAL_SLACK = 19


def padded_capacity(case: Fields, most_keys: int) -> int:
    """The slots for each sequence, in a call whose longest has so many keys."""
    return max(most_keys + (_USUAL_SLACK if case.cache_slack is None else int(case.cache_slack)), 1)


def padded_cache(call: CallView) -> Cache:
    """The slots past each length are poison."""
    lengths = call.indices(0).new_tensor([keys for _, keys in call.lengths])
    capacity = max(padded_capacity(call.problem.case, int(lengths.max())), call.capacity)
    call.give_integers("kv_lens", lengths)
    slots = call.indices(len(lengths) * capacity).view(-1, capacity)[
        call.indices(capacity) < lengths[:, None]
    ]
    return Cache(len(lengths), capacity, slots, capacity, call.problem.layout)


def cache_refusal(case: Fields, claims: Claims) -> str | None:
    return first_reason(
        (not {"bhsd", "bshd"}.intersection(claims.layouts), "a padded cache needs the layout bhsd or bshd"),
        (case.backward, "a padded cache has no gradients"),
        (case.quantizer not in (None, *PER_TENSOR), f"{case.quantizer} has no scales for a padded cache"),
    )


class PaddedCache(Feature):
    """A kernel that also names `block_table` may read `kv_lens` only with it, so it does not claim this."""

    name, stage = "padded cache", 52
    fields = (Field(84, "cache_slack", Integer("-x-cache-slack", "slack", least=0)),)
    parameters = (
        Parameter(
            "kv_lens",
            "int32 `[batch]`: each sequence's `s_kv` in a cache. Without "
            "`block_table`, `k` and `v` are padded, "
            "and slots past a length must not matter",
            spellings=("cache_seqlens", "seq_lens", "context_lens", "seqused_k"),
        ),
    )
    keywords = (
        Keyword(
            "finite_padding",
            False,
            "Unused slots of a paged or padded cache hold huge finite values in place of NaN. "
            "Kernels that load whole tiles need this. Any weight on such a slot still fails",
            true_or_false,
        ),
    )
    sizes = (size_of("cache_slack", least=0, counts_keys=True),)

    def is_claimed(self, claims: Claims) -> bool:
        is_dense = not {"bhsd", "bshd"}.isdisjoint(claims.layouts)
        return is_dense and "kv_lens" in claims.features and "block_table" not in claims.features

    def is_always_on(self, claims: Claims) -> bool:
        return self.is_claimed(claims) and "kv_lens" in claims.required

    def needs(self, case: Fields) -> list[str]:
        return ["kv_lens"]

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return cache_refusal(case, claims) if self.is_claimed(claims) else "its cache is not a padded one"

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("cache_slack", 0, 1, 37, 300)

    def coincidences(self, case: Fields) -> list[Setting]:
        """A capacity that is a power of two or whole tiles, and their neighbours."""
        whole = (1 << case.seq_len.bit_length(), -(-case.seq_len // 128) * 128)
        return each("cache_slack", *(size + more - case.seq_len for size in whole for more in (0, 0, 1)))

    def cache(self, call: CallView) -> Cache:
        return padded_cache(call)
