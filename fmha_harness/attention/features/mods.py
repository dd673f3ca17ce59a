"""FlexAttention's callables: passed to the kernel, or declared as the variant that it always computes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.bias import HIDING_FORMS
from fmha_harness.attention.formats import FP32
from fmha_harness.attention.parts import (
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
)
from fmha_harness.attention.spelling import (
    Choice,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import ProblemView, ScoreError
from fmha_harness.errors import SetupError


def relative(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score - ((i - j).abs() % 61 + (j > i) * 8) * 0.0625


def by_head(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score * (0.5 + (h % 3) * 0.25) + ((b + h + j) % 5) * 0.5


def pressed(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (score * 0.25).tanh() * 4 + ((i + j) % 3) * 0.5


def dilated(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i + 2 * j + h) % 3 != 0


def prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) | (j < 2 + 7 * b)


def tiles(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (i // 16 + j // 128 + b + h) % 2 == 1


def _function(value: Any) -> bool:
    if value is not None and not callable(value):
        raise ValueError("a function")
    return value is not None


def _evaluate(name: str, tile: Tile, *score: Tensor) -> Tensor:
    indices = (tile.sequence, tile.head, tile.row[None, None, None], tile.key[None, None, None, None])
    try:
        result = tile[name](*(part.clone() for part in score), *indices)
        shape = (len(indices[0]), *indices[1].shape[1:3], len(tile.rows), len(tile.key))
        result.expand(shape)
        if result.is_floating_point() != bool(score) or not (score or result.element_size() == 1):
            raise TypeError(f"it returned {result.dtype}")
    except (MemoryError, KeyboardInterrupt):
        raise
    except Exception as error:
        wanted = "(score, b, h, i, j), and return scores" if score else "(b, h, i, j), and return booleans"
        raise SetupError(
            f"the {name} {getattr(tile[name], '__name__', '')} failed with {type(error).__name__}: "
            f"{str(error)[:200]}; it must take tensors that broadcast, {wanted}"
        ) from None
    return result.expand(shape) if score else result


def _at_position(name: str, given: Arguments, offset: int) -> Arguments:
    return {name: lambda *values: given[name](*values[:-2], values[-2] + offset, values[-1])}


def _of_first(name: str, index: int, given: Arguments) -> Arguments:
    return {name: lambda *values: given[name](*values[:index], values[index] * 0, *values[index + 1 :])}


class _Mod(Feature):
    variants: tuple[Callable[..., Tensor], ...]
    on_if_required = True

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        named = {variant.__name__: variant for variant in self.variants}
        usual = claims.objects.get(self.name, self.variants[0])
        return {self.name: named.get(getattr(case, self.name), usual)}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return [] if claims.declares(self.name) else each(self.name, *(v.__name__ for v in self.variants))

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            (self.is_on(case) and claims.declares(self.name), f"it always computes its own {self.name}"),
            (case.dropout_p, f"the oracle can't read a dropout mask under a {self.name}"),
        )

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        name, (_, queries, keys) = self.name, problem.groups[0]
        yield Mistake(f"{name}_ignored", f"the {name} is not applied", {name: None}, varied=("length",))
        text = f"the {name} gets the position i + keys - queries, not the row i"
        yield Mistake(
            f"{name}_at_position",
            text,
            partial(_at_position, name, offset=keys - queries),
            varied=("length",),
        )
        text = f"the {name} gets its row and its key in the wrong order"
        yield Mistake(f"{name}_swapped", text, lambda a: {name: lambda *v: a[name](*v[:-2], v[-1], v[-2])})
        if (group := problem.heads // problem.kv_heads) > 1:
            yield Mistake(
                f"{name}_by_kv_head",
                f"the {name} gets the KV head, not the query head",
                lambda a: {name: lambda *v: a[name](*v[:-3], v[-3] // group, *v[-2:])},
                varied=("heads",),
            )
        if not self.hides and (scale := problem.scale):
            yield Mistake(
                f"{name}_before_scale",
                f"the {name} is applied before the scale",
                lambda a: {name: lambda score, *v: scale * a[name](score / scale, *v)},
                varied=("scale",),
            )
        for what, index, varied in (("head", -3, "heads"), ("sequence", -4, "batch")):
            yield Mistake(
                f"{name}_of_first_{what}",
                f"the {name} always gets {what} 0",
                partial(_of_first, name, index),
                varied=(varied,),
            )


def _field(place: int, name: str, variants: Sequence[Callable[..., Tensor]]) -> Field:
    flags = {v.__name__: f"-x-{name}-{v.__name__}".replace("_", "-") for v in variants}
    return Field(place, name, Choice(name.replace("_", "") + "_", **flags))


class ScoreMod(_Mod):
    name, stage, variants = "score_mod", 24, (relative, by_head, pressed)
    fields = (_field(79, name, variants),)
    parameters = (
        Parameter(
            name,
            "Then `score_mod(score, b, h, i, j)`, as in FlexAttention. `b` "
            "counts within the call, `h` is the query "
            "head, and `i` is the row, not the position. It works on broadcast tensors too",
        ),
    )
    keywords = (
        Keyword(
            name,
            False,
            "The kernel always computes this variant. The oracle evaluates it in float64",
            _function,
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        undoes = case.bias in HIDING_FORMS
        return super().refusal(case, claims) or first_reason(
            (undoes, "a score_mod may make -inf finite again")
        )

    def score(self, scores: Tensor, tile: Tile) -> Tensor:
        return _evaluate(self.name, tile, scores).to(scores.dtype).contiguous()

    def visible(self, tile: Tile) -> Tensor:
        """A key that it hides whatever the score."""
        low, high = (tile.key.new_full((1,) * 5, score).double() for score in (-64, 64))
        return (_evaluate(self.name, tile, low) != -math.inf) | (
            _evaluate(self.name, tile, high) != -math.inf
        )

    def widen(self, error: ScoreError, before: Tensor, tile: Tile) -> None:
        """What the errors so far can do to the function, and what fp32 does to it."""
        error.unshare()
        exact, most = self.score(before, tile), error.own * error.reach
        up, down, rounded = (
            (self.score(other, tile) - exact).nan_to_num(0, 0, 0).abs()
            for other in (before + most, before - most, before.float())
        )
        size = exact.nan_to_num(0, 0, 0).abs()
        error.own = (
            up.maximum(down) / error.reach + 2 * rounded + 4 * FP32.roundoff * (before.abs() + size + 4)
        )
        error.own += error.tanh_roundoff * size

    def curvature(self, arguments: Arguments) -> float:
        """No sharper than tanh."""
        return 2.0

    def clusters_weights(self, arguments: Arguments) -> bool:
        return True


class MaskMod(_Mod):
    name, stage, variants, hides = "mask_mod", 34, (dilated, prefix, tiles), True
    fields = (_field(80, name, variants),)
    parameters = (Parameter(name, "Visible: `mask_mod(b, h, i, j)`, with the indices of a `score_mod`"),)
    keywords = (Keyword(name, False, "Likewise", _function),)

    def visible(self, tile: Tile) -> Tensor:
        return _evaluate(self.name, tile).bool()
