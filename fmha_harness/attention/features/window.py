"""A query sees only the keys near its own position."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.lengths import sequence_groups
from fmha_harness.attention.parts import (
    MASK_TYPE,
    TOP_LEFT,
    Arguments,
    Field,
    Fields,
    Form,
    Mistake,
    Parameter,
    Setting,
    Size,
    Tensor,
    each,
    first_reason,
    shape,
    size_of,
)
from fmha_harness.attention.spelling import (
    Integer,
    Switch,
    Window,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import ProblemView

Sides = tuple[int | None, int | None]


def _sides(case: Fields) -> Sides | None:
    size = case.sliding_window_size
    if size is None or size >= case.seq_len:
        sides: Sides | None = case.window
        return sides
    return (size // 2, size // 2) if case.bidirectional else (size - 1, 0)


def _side(side: int) -> Size:
    def write(case: Fields, value: int) -> Setting:
        return {"window": tuple(value if at == side else old for at, old in enumerate(case.window))}

    return Size(
        lambda case: (getattr(case, "window", None) or (None, None))[side], write, least=0, counts_keys=True
    )


def _wider(case: Fields) -> Iterator[Setting]:
    """A window of 1, doubled, is also one too wide."""
    for more in (6, 16):
        yield {
            "window": case.window and tuple(None if side is None else side + more for side in case.window),
            "sliding_window_size": case.sliding_window_size and case.sliding_window_size + more,
        }


def _as_pair(sides: Sides | None, default: Any) -> Sides:
    open_side = None if None in default else -1
    left, right = (open_side if side is None else side for side in sides or (None, None))
    return left, right


def _as_count(sides: Sides | None, default: Any) -> int | None:
    if sides is None or sides[0] is None:
        return default if isinstance(default, int) and default <= 0 else None
    return sides[0] + 1


_PAIR = Form(
    ("window_size", "sliding_window"),
    "With a pair as its default, it is flash-attn's window: `(left, right)`, where -1 leaves a side open. "
    "If the default has `None`, that does",
    lambda value: isinstance(value, tuple | list) and len(value) == 2,
    _as_pair,
    lambda sides: tuple(None if side == -1 else side for side in sides),
)
_COUNT = Form(
    ("sliding_window",),
    "Otherwise it is Hugging Face's: a row sees the W keys that end at its own. It is passed only under a "
    "causal mask, and implies one where the kernel has no `causal`",
    lambda value: value is None or type(value) is int,
    _as_count,
    lambda count: (count - 1, 0) if count and count > 0 else None,
)


class SlidingWindow(Feature):
    name, stage, hides = "window", 31, True
    fields = (
        Field(
            12,
            "bidirectional",
            Switch("-bidirectional-sliding-window-mask", "bidir"),
            False,
            one_of=(MASK_TYPE, "direction"),
        ),
        Field(14, "sliding_window_size", Integer("-sliding-window-size", "w"), one_of=("reach",)),
        Field(60, "window", Window("-x-window", "window"), one_of=("reach",)),
    )
    parameters = (
        Parameter(
            "window",
            "`(left, right)`; visible: `p - left <= j <= p + right`. `None` leaves a side open",
            forms=(_PAIR, _COUNT),
        ),
    )
    sizes = (_side(0), _side(1), size_of("sliding_window_size"))

    def is_on(self, case: Fields) -> bool:
        return _sides(case) is not None

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        is_causal = _takes_count(claims) or not (case.window or case.bidirectional)
        return {"window": _sides(case), "causal": True} if is_causal else {"window": _sides(case)}

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        left, right = _sides(case) or (None, None)
        is_causal = left is not None and (right == 0 or case.causal)
        return first_reason(
            (_takes_count(claims) and not is_causal, "its sliding_window ends at a row's own key")
        )

    def needs(self, case: Fields) -> list[str]:
        """A window that ends at the query is causal by itself."""
        return ["window"]

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        windows: list[Sides] = [
            (0, 0),
            (2, None),
            (None, 5),
            (17, 40),
            (63, 0),
            (64, 0),
            (129, 0),
            (700, 100),
        ]
        if wide:  # the search redraws most sizes, so these count by their forms, which stand together
            windows = [(0, 0), (63, 0), (64, 0), (128, 0), (4095, 0), (1, 1), (17, 40), (700, 100)]
            windows += [(None, 5), (None, 70), (2, None), (32, None), (127, None), (255, None), (511, None)]
        windows += [(size, 0) for tile in claims.tiles for size in (tile - 1, tile)]
        if _takes_count(claims):
            windows = [(left, 0) for left, _ in windows if left is not None]
        return each("window", *dict.fromkeys(windows))

    def specials(self, claims: Claims) -> list[Setting]:
        """A side of 0 is often taken for no window at all."""
        forms = ((70, False), (70, True), (1, True)) if self.is_claimed(claims) else ()
        return [shape(rows, 70, window=(0, 0), causal=causal, probe="quick") for rows, causal in forms]

    def has_effect(self, case: Fields) -> bool:
        left, right = _sides(case) or (None, None)
        return any(
            (left is not None and left < keys - 1)
            or (right is not None and right < queries - 1 and not case.causal)
            for _, queries, keys in sequence_groups(case)
            if queries and keys
        )

    def simpler(self, case: Fields) -> list[Setting]:
        if not case.window or None in case.window:
            return []
        return each("window", (case.window[0], None), (None, case.window[1]))

    def span(self, tile: Tile) -> tuple[Tensor | None, Tensor | None]:
        left, right = tile["window"]
        return (
            None if left is None else tile.position - left,
            None if right is None else tile.position + right,
        )

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        left, right = problem.arguments["window"]
        spans = (
            lambda tile: (self.span(tile.top_left())[0], self.span(tile)[1]),
            lambda tile: self.span(tile.top_left()),
        )
        for span in spans:
            yield Mistake("top_left", f"the window {TOP_LEFT}", instead={"span": span}, varied=("length",))
        places = {"on the left": (1, 0), "on the right": (0, 1), "each way": (1, 1)}
        for place, (on_left, on_right) in places.items():
            if (on_left and left is None) or (on_right and right is None):
                continue
            for word, by in (("wide", 1), ("narrow", -1)):
                sides = (left + by if on_left else left, right + by if on_right else right)
                yield _other_window(f"window_too_{word}", f"the window is one key too {word} {place}", sides)
            edge = "" if on_left and on_right else f"'s {place.split()[-1]} edge"
            sides = (None if on_left else left, None if on_right else right)
            yield _other_window("window_ignored", f"the window{edge} is not applied", sides)
        if left != right:
            yield _other_window("window_swapped", "the window's left and right are swapped", (right, left))
        if right != 0 and not problem.arguments.get("causal"):
            yield _other_window("window_causal", "the window is taken to be causal", (left, 0))
        if left and right not in (0, left):
            yield _other_window("window_symmetric", "the window's left size is used each way", (left, left))
        if left:
            yield _other_window("window_halved", "the window is half as wide", (left // 2, right))
            yield _other_window("window_doubled", "the window is twice as wide", (2 * left, right))
        if 0 in (left, right):
            sides = (left or None, right or None)
            yield _other_window("window_ignored", "a side of 0 of the window is taken as no limit", sides)


def _takes_count(claims: Claims) -> bool:
    return _COUNT.names[0] in claims.forms


def _other_window(name: str, text: str, sides: Sides) -> Mistake:
    return Mistake(name, text, {"window": sides}, varied=("length", _wider))
