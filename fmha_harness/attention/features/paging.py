"""K and V in a pool of pages, which sequences find through a table, and may share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.lengths import Group, sequence_groups
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Keyword,
    Parameter,
    Setting,
    each,
    first_reason,
    one_of,
    size_of,
)
from fmha_harness.attention.spelling import (
    Choice,
    Integer,
)
from fmha_harness.attention.views import Cache, CallView, DrawView, Values

LAYOUT = Choice(
    packed_qkv="", contiguous_q_kv="-contiguous-q-kv", separate_q_k_v="-separate-q-k-v", paged_kv="-paged-kv"
)
_ORDERS = ("ordered", "swapped")
"""Beside the usual shuffle. With `swapped`, each row of the table starts and ends as if it were ordered."""
_DEFAULT_SIZE = 64
_SPARE_PAGES = 3


def page_size(case: Fields, claims: Claims) -> int:
    return case.tokens_per_block or next(iter(claims.page_sizes), _DEFAULT_SIZE)


def is_paged(case: Fields, claims: Claims) -> bool:
    """A kernel that has only the paged layout runs every case in it."""
    return case.layout == "paged_kv" or claims.layouts == ("paged",)


class Paging(Feature):
    name, stage = "paged KV", 50
    fields = (
        Field(21, "layout", LAYOUT, "packed_qkv"),
        Field(22, "tokens_per_block", Integer("-tokens-per-block", "page")),
        Field(92, "page_order", Choice("pages_", **{name: f"-x-pages-{name}" for name in _ORDERS})),
    )
    parameters = (
        Parameter(
            "block_table",
            "int32 `[batch, pages]`: each sequence's pages in the pool",
            spellings=("page_table", "block_tables"),
        ),
    )
    keywords = (
        Keyword(
            "cache",
            None,
            'How a page lies in memory: `"nhd"` as `[size, heads, dim]`, '
            'or `"hnd"`. `k` and `v` keep their shape',
            one_of(None, "nhd", "hnd"),
        ),
        Keyword(
            "fused_cache",
            None,
            "`k` and `v` are the halves of one tensor, along its axis 0, or its axis 1 after the pages",
            one_of(None, 0, 1),
        ),
    )
    sizes = (size_of("tokens_per_block", aligned=True, counts_keys=True),)

    @cached_property
    def off(self) -> Setting:
        return {"layout": "separate_q_k_v", "tokens_per_block": None, "page_order": None}

    def is_on(self, case: Fields) -> bool:
        return case.layout == "paged_kv"

    def is_claimed(self, claims: Claims) -> bool:
        return "paged" in claims.layouts

    def is_always_on(self, claims: Claims) -> bool:
        return claims.layouts == ("paged",)

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        size = page_size(case, claims)
        return first_reason(
            (not self.is_claimed(claims), "it does not declare the paged layout"),
            (claims.page_sizes and size not in claims.page_sizes, f"it declares no page size {size}"),
            (case.backward, "a paged cache has no gradients"),
            (
                claims.declares("fused_cache") is not None and case.head_dim_v not in (None, case.head_dim),
                "a fused cache needs dv = d",
            ),
        )

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        sizes = claims.page_sizes or (
            16,
            1,
            64,
            256,
            48,
            1024,
            *((2, 7, 8, 32, 96, 128, 200, 384, 512) if wide else ()),
        )
        return [{"layout": "paged_kv", "tokens_per_block": size} for size in sizes]

    def coincidences(self, case: Fields) -> list[Setting]:
        return each("page_order", *_ORDERS, _ORDERS[1])

    def simpler(self, case: Fields) -> list[Setting]:
        return [{"page_order": None}] if case.page_order else []

    def cache(self, call: CallView) -> Cache:
        """Shuffled pages. Spare ones and the ends of last ones are poison; a spare one pads the table."""
        problem, size = call.problem, call.problem.page_size
        lengths = call.indices(0).new_tensor([keys for _, keys in call.lengths])
        pages = (lengths + size - 1) // size
        used, width = int(pages.sum()), max(int(pages.max()), 1)
        order = lengths.new_tensor(_page_order(call, pages.tolist()))
        table = order[-1].repeat(len(lengths), width)
        table[call.indices(width) < pages[:, None]] = order[:-1]
        shared = [
            batch.arguments.get("shared_pages", 0) for batch in call.batches for _ in range(len(batch.q))
        ]
        table = table[shared.index(max(shared))].where(
            call.indices(width) < lengths.new_tensor(shared)[:, None], table
        )
        slots = (table[..., None] * size + call.indices(size)).flatten(1)
        smallest_page = size * problem.kv_heads * min(call.batches[0].fed[x].shape[-1] for x in (1, 2))
        skipped = call.far // smallest_page + 1 if call.far else 0
        call.give_integers("block_table", table + skipped)
        call.give_integers("kv_lens", lengths)
        live = call.indices(width * size) < lengths[:, None]
        order, fused = problem.claims.declares("cache"), problem.claims.declares("fused_cache")
        heads_first = order == "hnd" if order or fused is not None else None
        return Cache(
            used + _SPARE_PAGES, size, slots[live], width * size, "bshd", skipped, heads_first, fused
        )


def _page_order(call: CallView, pages: list[int]) -> list[int]:
    """The pages of each sequence in turn, and then a spare one."""
    used, how = sum(pages), call.problem.case.page_order
    if not how:
        return call.random.sample(range(used + _SPARE_PAGES), used + 1)
    order, spare = list(range(used + 2)), used + 1
    for start, count in zip(accumulate(pages, initial=0), pages, strict=False) if how == "swapped" else ():
        if inner := range(start + 1, start + count - 1):
            one, other = call.random.sample(inner, 2) if len(inner) > 1 else (inner[0], spare)
            order[one], order[other] = order[other], order[one]
    return order[:spare]


def _needs_pages(case: Fields) -> str | None:
    return None if case.layout == "paged_kv" else "shared_prefix needs layout='paged_kv'"


class SharedPrefix(Feature):
    name, stage = "shared prefix", 51
    fields = (Field(75, "shared_prefix", Integer("-x-shared-prefix", "prefix"), check=_needs_pages),)
    sizes = (size_of("shared_prefix"),)

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason((case.probe == "masked_nan", "a page that one sequence hides, another may see"))

    def has_effect(self, case: Fields) -> bool:
        pages = partial(_whole_pages, case, case.tokens_per_block or _DEFAULT_SIZE)
        return (
            self.is_on(case) and sum(group.sequences for group in sequence_groups(case) if pages(group)) > 1
        )

    def draw(self, draw: DrawView) -> Arguments:
        """Another sequence's values would spoil a probe that needs each sequence's to keep their sign."""
        pages = _whole_pages(draw.problem.case, draw.problem.page_size, draw.group)
        return {"shared_pages": 0 if draw.probe.tests_bias else pages}

    def share_across_sequences(self, draws: Sequence[DrawView], values: Sequence[Values]) -> None:
        counts = [draw.arguments["shared_pages"] * draw.problem.page_size for draw in draws]
        giver = values[counts.index(max(counts))]
        for count, taker in zip(counts, values, strict=True):
            taker.k[:, :, :count] = giver.k[:1, :, :count].clone()
            taker.v[:, :, :count] = giver.v[:1, :, :count].clone()


def _whole_pages(case: Fields, size: int, group: Group) -> int:
    """The queries' own keys are never shared."""
    return max(min(int(case.shared_prefix), group.keys - group.queries), 0) // size
