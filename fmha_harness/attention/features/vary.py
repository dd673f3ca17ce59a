"""Parameters of the kernel's own, such as a number of splits, which must not change what it computes."""

from __future__ import annotations

import math
import random
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    OWN_PARAMETERS,
    Arguments,
    Field,
    Fields,
    Keyword,
    Setting,
    each,
)
from fmha_harness.attention.spelling import (
    Assignments,
)

_MOST_COMBINATIONS = 64


def _label(value: Any, index: int) -> str:
    """How a case names a value."""
    is_plain = isinstance(value, int | str | None) and re.fullmatch(r"\w{1,32}", str(value), re.ASCII)
    return str(value) if is_plain else f"no{index}"


def _labelled(declared: Any) -> tuple[tuple[str, tuple[str, ...]], ...]:
    if not isinstance(declared, Mapping) or not all(
        isinstance(name, str)
        and name.isascii()
        and isinstance(values, list | tuple | range)
        and 0 < len(values) <= 1000
        for name, values in declared.items()
    ):
        raise ValueError(
            'a dict from its parameters to 1 to 1,000 values each, as in {"num_splits": (1, 2, 8)}'
        )
    return tuple(
        (name, tuple(_label(v, at) for at, v in enumerate(values))) for name, values in declared.items()
    )


class Vary(Feature):
    name, stage = "its own parameters", 60
    fields = (Field(86, "vary", Assignments("-x-vary", "vary")),)
    keywords = (
        Keyword(
            "vary",
            (),
            'Its own parameters and values for them, as in `{"num_splits": (1, 2, 8)}`. '
            "Each must stay within the "
            "bound; bits may differ",
            _labelled,
        ),
    )

    def is_claimed(self, claims: Claims) -> bool:
        return bool(claims.declares("vary"))

    def own_parameters(self, claims: Claims) -> list[str]:
        return [name for name, _ in claims.declares("vary") or ()]

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        """A parameter that the case leaves out keeps its default. If it has none, it gets its first value."""
        chosen, labels, own = dict(case.vary or ()), dict(claims.declares("vary") or ()), {}
        for name, values in claims.objects.get("vary", {}).items():
            if name in chosen or name in claims.required:
                own[name] = values[labels[name].index(chosen[name]) if name in chosen else 0]
        return {OWN_PARAMETERS: own}

    def needs(self, case: Fields) -> list[str]:
        return []

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        labels = dict(claims.declares("vary") or ())
        others = (f"{name}={label}" for name, label in case.vary or () if label not in labels.get(name, ()))
        return next((f"it does not declare that it varies {other}" for other in others), None)

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        """All combinations if they are few; else enough to hold each value."""
        declared = claims.declares("vary")
        by_name = [[(name, label) for label in labels] for name, labels in declared]
        if math.prod(map(len, by_name)) <= _MOST_COMBINATIONS:
            return each("vary", *product(*by_name))
        count, draw = max(_MOST_COMBINATIONS, *map(len, by_name)), random.Random(0)
        columns = [draw.sample((pairs * count)[:count], count) for pairs in by_name]
        return each("vary", *zip(*columns, strict=True))

    def counts(self, case: Fields) -> list[int]:
        """A number may be one of splits, which share out keys or whole tiles of them."""
        numbers = [int(label) for _, label in case.vary or () if label.isdigit() and int(label) > 1]
        return [number * tile for number in numbers for tile in (1, 16, 32, 64, 128)]

    def simpler(self, case: Fields) -> list[Setting]:
        return each("vary", *(case.vary[:at] + case.vary[at + 1 :] or None for at in range(len(case.vary))))
