"""A mask given as data."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    MASK_TYPE,
    Arguments,
    Field,
    Fields,
    Keyword,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    broadcast_mistakes,
    each,
    first_reason,
    one_of,
)
from fmha_harness.attention.patterns import PATTERNS
from fmha_harness.attention.spelling import (
    Name,
    Switch,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView
from fmha_harness.errors import CaseError, suggest

_LARGEST_DISTINCT = 1 << 24
"""Above this many elements, all heads and sequences share one mask."""


def pattern_of(case: Fields) -> str | None:
    return "causal" if case.custom_mask else case.mask_pattern


class Mask(Feature):
    name, stage, hides = "mask", 33, True
    fields = (
        Field(13, "custom_mask", Switch("-custom-mask", "custom"), False, one_of=(MASK_TYPE, "mask")),
        Field(63, "mask_pattern", Name("-x-mask", "mask_"), one_of=("mask",)),
    )
    parameters = (
        Parameter(
            "mask",
            "Boolean `[batch, heads, s_q, s_kv]`, true where visible",
            spellings=("attn_mask",),
            axes="bhqk",
            padding=True,  # so that only the lengths hide it
            neutral=True,
        ),
    )
    keywords = (
        Keyword(
            "mask_axes",
            "bhqk",
            'Those along which `mask` varies: also `"bqk"`, `"qk"`, or `"bk"` for a mask of keys. '
            "It keeps its shape",
            one_of("bhqk", "bqk", "qk", "bk"),
        ),
    )

    def is_always_on(self, claims: Claims) -> bool:
        return False

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        has_rows = "q" in (claims.declares("mask_axes") or "q")
        return first_reason((pattern_of(case) == "causal" and not has_rows, "its mask has no axis for rows"))

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        names = ["random", "empty_rows", "blocks"]
        return each(
            "mask_pattern",
            *["band", "left_padding", *names, "prefix", "documents", "holes"] if wide else names,
        )

    def draw(self, draw: DrawView) -> Arguments:
        name = str(pattern_of(draw.problem.case))
        if name not in PATTERNS:
            raise CaseError(f"-x-mask {name} is not known; {suggest(name, PATTERNS)}")
        batch, queries, keys = draw.group
        size = (batch, draw.problem.heads, queries, keys)
        axes = draw.problem.claims.declares("mask_axes") or "bhqk"
        if math.prod(size) > _LARGEST_DISTINCT and "q" in axes:
            axes = "qk"
        b, h, q, k = (n if axis in axes else min(n, 1) for n, axis in zip(size, "bhqk", strict=True))
        return {"mask": PATTERNS[name]((b, h, q, k), draw).expand(size)}

    def visible(self, tile: Tile) -> Tensor:
        return tile["mask"]

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        yield Mistake(
            "mask_ignored", "the `mask` argument is not applied", {"mask": None}, varied=("length",)
        )
        text = "`mask` is read the wrong way round: true means visible"
        yield Mistake("mask_inverted", text, lambda given: {"mask": ~given["mask"]}, varied=("length",))
        text = "every row uses the `mask` of row 0"
        yield Mistake(
            "mask_of_first_row", text, lambda a: {"mask": a["mask"][:, :, :1].expand(a["mask"].shape)}
        )
        if all(group.queries == group.keys for group in problem.groups):
            yield Mistake("mask_transposed", "`mask` is transposed", lambda a: {"mask": a["mask"].mT})
        causal = {"visible": lambda tile: tile.key <= tile.position}
        if any(group.queries > 1 for group in problem.groups):
            yield Mistake("mask_taken_as_causal", "`mask` is taken to be causal", instead=causal)
        yield from broadcast_mistakes(self.parameters[0])
