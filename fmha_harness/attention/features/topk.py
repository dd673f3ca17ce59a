"""Sparse attention over a list of keys for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator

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
    broadcast_mistakes,
    changed,
    each,
    first_reason,
    size_of,
)
from fmha_harness.attention.spelling import (
    Integer,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView

_USUAL = 64
_STEPS = (7, 11, 101, 1009, 4099)


class TopK(Feature):
    name, stage, hides, on_if_required = "top-k", 36, True, True
    fields = (Field(82, "topk", Integer("-x-topk", "top")),)
    parameters = (
        Parameter(
            "topk_indices",
            "int32 `[batch, kv_heads, s_q, n]`, laid out as `q` is: the "
            "only keys that a row may see. They are "
            "distinct and in any order; -1, anywhere, is padding",
            axes="bgq.",
            follows_q=True,
        ),
    )
    sizes = (size_of("topk", counts_keys=True),)

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason((case.dropout_p, "the oracle can't read a dropout mask under top-k"))

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("topk", 4, 33, 64, 200, *(1, 128, 513, 2048) if wide else ())

    def draw(self, draw: DrawView) -> Arguments:
        """A walk round the keys in steps that share no factor with their number meets none twice.

        Some rows walk back from their own position, so that a causal mask or a window leaves them keys.
        """
        batch, queries, keys = draw.group
        count, rows = draw.problem.case.topk or _USUAL, (batch, draw.problem.kv_heads, queries, 1)
        turn = draw.uniform((count,), 0, 1).argsort()
        steps = turn.new_tensor([-1, *(step for step in _STEPS if keys % step)])
        step = steps[draw.integers(rows, len(steps))].where(draw.coin(rows, 3), -1)
        start = draw.integers(rows, keys).where(step > 0, draw.indices(queries)[:, None] + keys - queries + 1)
        used = (turn < keys) & draw.coin((*rows[:3], count), 6) & draw.coin(rows, 16)
        return {"topk_indices": ((start + step * turn) % max(keys, 1)).where(used, -1).int()}

    def visible(self, tile: Tile) -> Tensor:
        chosen, keys = tile["topk_indices"].long(), len(tile.key)
        marks = (chosen < 0).new_zeros((*chosen.shape[:-1], keys + 1))
        return marks.scatter_(-1, chosen.where(chosen >= 0, keys).clamp(max=keys), True)[..., :keys]

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        changes: dict[tuple[str, str], Callable[[Tensor], Tensor | None]] = {
            ("topk_ignored", "`topk_indices` is not applied"): lambda chosen: None,
            ("topk_padding_is_key_0", "the padding of `topk_indices` is taken for key 0"): lambda c: c.clamp(
                min=0
            ),
            ("topk_stops_at_padding", "`topk_indices` is read only up to its first -1"): (
                lambda chosen: chosen.where((chosen < 0).cumsum(-1) == 0, -1)
            ),
        }
        for (name, text), change in changes.items():
            yield Mistake(name, text, changed("topk_indices", change), varied=("length",))
        last = {
            "visible": lambda t: (
                self.visible(t) | (t["topk_indices"] < 0).any(-1, True) & (t.key == len(t.key) - 1)
            )
        }
        text = "the padding of `topk_indices`, -1, wraps round to the last key"
        yield Mistake("topk_padding_is_last_key", text, instead=last, varied=("length",))

        def first(count: int) -> Callable[[Arguments], Arguments]:
            return changed("topk_indices", lambda chosen: chosen[..., :count])

        for count in (16, 32, 64, 128, 256, 512, 1024):
            yield Mistake(
                "topk_cut_short", f"only the first {count} of `topk_indices` are read", first(count)
            )
        yield from broadcast_mistakes(self.parameters[0])
