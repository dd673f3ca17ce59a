"""Rotary position embedding, applied inside the kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.formats import input_format
from fmha_harness.attention.lengths import has_more_queries
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    first_reason,
)
from fmha_harness.attention.spelling import (
    Choice,
    Switch,
)
from fmha_harness.attention.views import CallView, DrawView, ProblemView, Values

_SHARES = {"full": 1, "half": 2, "quarter": 4}
"""Of the channels, one in so many is rotated."""
_SPARE_ROWS = 3


def rotated_channels(case: Fields) -> int:
    return max(case.head_dim // _SHARES[case.rotary or "full"] // 2 * 2, 2)


def _needs_rotary(case: Fields) -> str | None:
    return None if case.rotary else "rotary_interleaved needs rotary"


class Rotary(Feature):
    name, stage, on_if_required = "rotary", 11, True
    fields = (
        Field(77, "rotary", Choice("rope_", **{share: f"-x-rotary-{share}" for share in _SHARES})),
        Field(
            78,
            "rotary_interleaved",
            Switch("-x-rotary-interleaved", "interleaved"),
            False,
            check=_needs_rotary,
        ),
    )
    parameters = (
        Parameter(
            "rotary_cos",
            "fp32 `[positions, r / 2]`. Before all else, the first `r` "
            "channels of q are rotated by row `p`, and "
            "of a key by row `j`: `(a, b)` becomes `(a cos - b sin, a sin "
            "+ b cos)`. With `k_new`, only the new "
            "keys are. Rotated values may be rounded to the input type",
            beside=("rotary_sin",),
            axes="..",
        ),
        Parameter("rotary_sin", "Likewise", beside=("rotary_cos",), axes=".."),
        Parameter(
            "rotary_interleaved",
            "True: the pairs are channels `(2c, 2c + 1)`. False: `(c, c + r / 2)`",
            off=False,
            beside=("rotary_cos", "rotary_sin"),
        ),
    )

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"rotary_interleaved": case.rotary_interleaved}

    def needs(self, case: Fields) -> list[str]:
        return ["rotary_cos", "rotary_sin", *(["rotary_interleaved"] if case.rotary_interleaved else [])]

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return first_reason(
            (case.head_dim < 2, "a rotation needs two channels"),
            (has_more_queries(case), "a rotated query needs a position, so no fewer keys than queries"),
            (input_format(case.precision).bits <= 8, "a rotated 8-bit Q would have to be quantized again"),
        )

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        ways = (False, True) if "rotary_interleaved" in claims.features else (False,)
        return [{"rotary": share, "rotary_interleaved": way} for share in _SHARES for way in ways]

    def simpler(self, case: Fields) -> list[Setting]:
        return [self.off, {"rotary": "full"}]

    def draw(self, draw: DrawView) -> Arguments:
        """Any angles, since a kernel must read its tables. Quarter turns leave an exact probe exact."""
        size = (max(group.keys for group in draw.problem.groups), rotated_channels(draw.problem.case) // 2)
        if draw.probe.exact_q:
            angle = draw.integers(size, 4) * (math.pi / 2)
            return {"rotary_cos": angle.cos().round(), "rotary_sin": angle.sin().round()}
        angle = draw.uniform(size, 0, 2 * math.pi)
        tables = {"rotary_cos": angle.cos(), "rotary_sin": angle.sin()}
        if draw.problem.case.backward:  # gradients are compared after a rotation, which must keep lengths
            return tables
        return {name: draw.rounded(table) for name, table in tables.items()}

    def draw_values(self, draw: DrawView, build: Callable[[DrawView], Values]) -> Values:
        values = build(draw)
        if not draw.probe.exact_q:
            return values
        q, k = self.transform_qk(values.q, values.k, self.undoing(draw.arguments))
        return values._replace(q=q, k=k)

    def transform_qk(self, q: Tensor, k: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        first = k.shape[2] - q.shape[2]
        return _rotated(q, 0, first, arguments), _rotated_keys(k, first, arguments)

    def undoing(self, arguments: Arguments) -> Arguments:
        """Rounded tables don't quite keep lengths."""
        cos, sin = arguments["rotary_cos"].double(), arguments["rotary_sin"].double()
        square = cos * cos + sin * sin
        return {**arguments, "rotary_cos": cos / square, "rotary_sin": -sin / square}

    def operand_roundings(self, arguments: Arguments) -> int:
        """A quarter turn only swaps channels and signs."""
        cos, sin = arguments["rotary_cos"], arguments["rotary_sin"]
        return int(bool(((cos * sin).abs() + (cos + sin).frac().abs() > 0).any()))

    def arrange(self, call: CallView) -> None:
        """As in a model, the tables are longer than they need be. Those rows must not matter."""
        for name in ("rotary_cos", "rotary_sin"):
            table = call.batches[0].arguments[name]
            longer = table.new_full((max(call.capacity, len(table)) + _SPARE_ROWS, table.shape[1]), math.nan)
            longer[: len(table)] = table
            call.give(name, longer)

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        yield Mistake("rotary_ignored", "nothing is rotated", {"rotary_cos": None})
        text = "the rotation goes the wrong way round"
        yield Mistake("rotary_backwards", text, lambda given: {"rotary_sin": -given["rotary_sin"]})
        interleaved = problem.arguments.get("rotary_interleaved")
        text = f"the rotated pairs are channels {'(c, c + r / 2)' if interleaved else '(2c, 2c + 1)'}"
        yield Mistake("rotary_pairs", text, {"rotary_interleaved": not interleaved})
        text = "a query is rotated by its row i, not by its position i + keys - queries"
        yield Mistake("rotary_top_left", text, instead={"transform_qk": _by_row}, varied=("length",))
        for name, text, turn in (
            ("rotary_q_only", "the keys are not rotated", lambda q, k, a: (self.transform_qk(q, k, a)[0], k)),
            (
                "rotary_k_only",
                "the queries are not rotated",
                lambda q, k, a: (q, self.transform_qk(q, k, a)[1]),
            ),
        ):
            yield Mistake(name, text, instead={"transform_qk": turn})
        text = "`rotary_cos` and `rotary_sin` are swapped"
        yield Mistake(
            "rotary_swapped", text, lambda a: {"rotary_cos": a["rotary_sin"], "rotary_sin": a["rotary_cos"]}
        )
        if "k_new" in problem.arguments:
            yield Mistake("rotary_twice", "the keys in the cache are rotated again", {"k_new": None})


def _rotated(x: Tensor, start: int, position: int, arguments: Arguments) -> Tensor:
    """The rows from `start` on, of which the first is at `position`."""
    rows = slice(position, position + x.shape[2] - start)
    cos, sin = arguments["rotary_cos"][rows].double(), arguments["rotary_sin"][rows].double()
    half, result = cos.shape[1], x.double().clone()
    pairs = [slice(0, half), slice(half, 2 * half)]
    if arguments.get("rotary_interleaved"):
        pairs = [slice(0, 2 * half, 2), slice(1, 2 * half, 2)]
    a, b = (result[:, :, start:, channels] for channels in pairs)
    a[...], b[...] = a * cos - b * sin, a * sin + b * cos
    return result


def _rotated_keys(k: Tensor, first_new: int, arguments: Arguments) -> Tensor:
    start = first_new if "k_new" in arguments else 0
    return _rotated(k, start, start, arguments)


def _by_row(q: Tensor, k: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
    return _rotated(q, 0, 0, arguments), _rotated_keys(k, k.shape[2] - q.shape[2], arguments)
