"""ALiBi: a penalty on the distance between a query and a key, at a slope for each head."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    each,
    shape,
)
from fmha_harness.attention.spelling import (
    Switch,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView, ScoreError


class Alibi(Feature):
    name, stage = "ALiBi", 22
    fields = (
        Field(25, "alibi", Switch("-alibi", "alibi"), False, one_of=("alibi",)),
        Field(62, "alibi_non_causal", Switch("-x-alibi", "xalibi"), False, one_of=("alibi",)),
    )
    parameters = (
        Parameter("alibi_slopes", "Then `- slope * abs(p - j)`; fp32, `[heads]`", axes="h", neutral=0),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"causal": True} if case.alibi else {}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("alibi_non_causal", True)

    def specials(self, claims: Claims) -> list[Setting]:
        """The usual series differs for six heads. With many queries, the LSE is large though the scores are
        exact."""
        shapes = [shape(40, 40, num_head=6), shape(600, 20)] if self.is_claimed(claims) else []
        return [setting | {"alibi_non_causal": True} for setting in shapes]

    def draw(self, draw: DrawView) -> Arguments:
        """Near the usual series, but not on it: a kernel must read its slopes, not recompute them."""
        heads = draw.problem.heads
        slopes = 2 ** (-8 * (draw.indices(heads) + draw.uniform((heads,), 0.25, 1)) / heads)
        longest = max(max(group.queries, group.keys, 2) for group in draw.problem.groups)
        return {"alibi_slopes": slopes * (2 / longest) if draw.probe.keeps_scores_small else slopes}

    def score(self, scores: Tensor, tile: Tile) -> Tensor:
        return scores - tile["alibi_slopes"] * (tile.position - tile.key).abs()

    def widen(self, error: ScoreError, before: Tensor, tile: Tile) -> None:
        """A causal kernel may add slope * j in place of the distance."""
        error.size = error.size + tile["alibi_slopes"].abs() * (len(tile.key) + max(-tile.offset, 0))

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        distances: dict[tuple[str, str], Callable[[Tile], Tensor]] = {
            ("alibi_ignored", "ALiBi is not applied"): lambda t: 0 * t.key,
            ("alibi_top_left", "ALiBi measures from row i, not from i + keys - queries"): (
                lambda t: (t.row - t.key).abs()
            ),
            ("alibi_signed", "ALiBi takes the signed distance, so later keys gain"): lambda t: (
                t.position - t.key
            ),
            ("alibi_added", "ALiBi is added, not subtracted"): lambda t: -(t.position - t.key).abs(),
            ("alibi_scaled", "ALiBi is multiplied by the scale"): (
                lambda t: (t.position - t.key).abs().double() * problem.scale
            ),
            ("alibi_in_base_2", "ALiBi is added to scores in base 2, without a factor log2(e)"): (
                lambda t: (t.position - t.key).abs().double() * 0.6931471805599453
            ),
            ("alibi_off_by_one", "ALiBi measures from one key too late"): (
                lambda t: (t.position + 1 - t.key).abs()
            ),
            ("alibi_off_by_one", "ALiBi measures from one key too early"): (
                lambda t: (t.position - 1 - t.key).abs()
            ),
        }
        for (name, text), distance in distances.items():
            varied = "scale" if name == "alibi_scaled" else "length"
            yield Mistake(name, text, instead={"score": partial(_at_distance, distance)}, varied=(varied,))
        usual = [2 ** (-8 * (head + 1) / problem.heads) for head in range(problem.heads)]
        yield Mistake(
            "alibi_slopes_recomputed",
            "the usual series of slopes is used, not `alibi_slopes`",
            lambda given: {"alibi_slopes": given["alibi_slopes"].new_tensor(usual)},
        )


def _at_distance(distance: Callable[[Tile], Tensor], scores: Tensor, tile: Tile) -> Tensor:
    return scores - tile["alibi_slopes"] * distance(tile)
