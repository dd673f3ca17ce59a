"""A query sees no later key."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.lengths import sequence_groups
from fmha_harness.attention.parts import (
    MASK_TYPE,
    TOP_LEFT,
    Arguments,
    Field,
    Fields,
    Keyword,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    each,
    first_reason,
    one_of,
    true_or_false,
)
from fmha_harness.attention.spelling import (
    Switch,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import ProblemView


class Causal(Feature):
    name, stage, hides = "causal", 30, True
    fields = (
        Field(10, "causal", Switch("-causal-mask", "causal"), False, one_of=(MASK_TYPE,)),
        Field(
            11,
            "sliding_or_chunked_causal",
            Switch("-sliding-or-chunked-causal-mask", "local"),
            False,
            one_of=(MASK_TYPE,),
        ),
    )
    parameters = (Parameter("causal", "Visible: `j <= p`", off=False, spellings=("is_causal",)),)
    keywords = (
        Keyword(
            "always_causal",
            False,
            "It is only for causal attention, and needs no parameter `causal`",
            true_or_false,
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason((not self.is_on(case), "it is always causal"))

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"causal": True}

    def needs(self, case: Fields) -> list[str]:
        """A window that ends at the query is causal by itself."""
        return [] if not case.causal and (case.sliding_window_size or math.inf) < case.seq_len else ["causal"]

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("causal", True)

    def has_effect(self, case: Fields) -> bool:
        hides = any(group.queries > 1 and group.keys for group in sequence_groups(case))
        return self.is_on(case) and hides and not (case.window and case.window[1] == 0)

    def span(self, tile: Tile) -> tuple[None, Tensor]:
        return None, tile.position

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        moves: dict[tuple[str, str], Callable[[Tile], Tile]] = {
            ("top_left", TOP_LEFT): Tile.top_left,
            ("causal_sees_next_key", "is one key too wide"): lambda tile: tile.moved(1),
            ("causal_hides_own_key", "hides a row's own key"): lambda tile: tile.moved(-1),
            ("causal_offset_negated", "is offset by queries - keys, not by keys - queries"): (
                lambda tile: tile.moved(-2 * tile.offset)
            ),
        }
        for (name, text), move in moves.items():
            moved = {"span": lambda tile, move=move: self.span(move(tile))}
            yield Mistake(name, f"the causal mask {text}", instead=moved, varied=("length",))
        yield Mistake(
            "causal_ignored", "the causal mask is not applied", {"causal": None}, varied=("length",)
        )
        later = {"span": lambda tile: (tile.position, None)}
        yield Mistake("causal_reversed", "the causal mask hides earlier keys, not later ones", instead=later)


class TopLeft(Feature):
    name, stage = "top-left alignment", 30.5
    keywords = (
        Keyword(
            "alignment",
            "bottom_right",
            'With `"top_left"`, as in torch\'s `is_causal`, row `i` is at position `i`',
            one_of("bottom_right", "top_left"),
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        needs_last_keys = case.append or case.rotary or case.tree_mask or "k_new" in claims.required
        return first_reason(
            (
                (needs_last_keys or "rotary_cos" in claims.required)
                and any(group.queries != group.keys for group in sequence_groups(case)),
                "it aligns at the top left, but here the queries belong to the last keys",
            )
        )
