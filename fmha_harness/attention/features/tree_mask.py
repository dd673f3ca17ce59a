"""Speculative decoding: which of the draft tokens each of them sees."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.lengths import has_more_queries, query_length
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    broadcast_mistakes,
    changed,
    each,
    first_reason,
)
from fmha_harness.attention.spelling import (
    Choice,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView


class TreeMask(Feature):
    name, stage, hides, on_if_required = "tree mask", 35, True, True
    fields = (Field(81, "tree_mask", Choice("draft_", tree="-x-draft-tree", any="-x-draft-any")),)
    parameters = (
        Parameter(
            "tree_mask",
            "Boolean `[batch, s_q, s_q]`: which of the last `s_q` keys a "
            "row sees. It sees all keys before those",
            axes="bq.",
            padding=True,
            neutral=True,
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason((has_more_queries(case), "a tree mask needs a key for each query"))

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("tree_mask", "tree", "any")

    def has_effect(self, case: Fields) -> bool:
        return self.is_on(case) and query_length(case) > 2

    def draw(self, draw: DrawView) -> Arguments:
        """In a tree a token sees itself and its ancestors. `any` also has it see later ones."""
        batch, queries, _ = draw.group
        token = draw.indices(queries)
        seen = (token[:, None] == token).expand(batch, -1, -1)
        if draw.problem.case.tree_mask == "any":
            return {"tree_mask": seen | draw.coin((batch, queries, queries), 2)}
        parent = (token * draw.uniform((batch, queries), 0, 1)).long()
        for _ in range(queries.bit_length()):
            seen = seen | seen.gather(1, parent[..., None].expand(seen.shape))
            parent = parent.gather(1, parent)
        return {"tree_mask": seen}

    def visible(self, tile: Tile) -> Tensor | None:
        if tile.offset == len(tile.key):
            return None
        return tile["tree_mask"][..., (tile.key - tile.offset).clamp(min=0)] | (tile.key < tile.offset)

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        changes: dict[tuple[str, str], Callable[[Tensor], Tensor | None]] = {
            ("tree_mask_ignored", "the tree mask is not applied"): lambda mask: None,
            ("tree_mask_causal", "the tree mask is taken to be causal"): lambda mask: (mask | True).tril(),
            ("tree_mask_triangle", "only the lower triangle of the tree mask is read"): lambda mask: (
                mask.tril()
            ),
            ("tree_mask_transposed", "the tree mask is transposed"): lambda mask: mask.mT,
        }
        for (name, text), change in changes.items():
            yield Mistake(name, text, changed("tree_mask", change), varied=("length",))
        yield from broadcast_mistakes(self.parameters[0])
