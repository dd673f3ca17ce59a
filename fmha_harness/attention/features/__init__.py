"""One file for each feature. A class that derives from `Feature` is one; there is nothing to register."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import NO_CLAIMS, Feature, Role
from fmha_harness.attention.parts import Arguments, Field, Fields


def _discover() -> Iterator[Feature]:
    for info in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{info.name}")
        own = [
            value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__
        ]
        for value in own:
            if isinstance(value, type) and issubclass(value, Feature) and not value.__name__.startswith("_"):
                yield _checked(value())


def _checked(feature: Feature) -> Feature:
    """A field that reached neither the kernel nor a refusal would pass without being tested."""
    reaches_kernel = any(
        map(feature.overrides, ("arguments", "draw", "cache", "arrange", "needs", "refusal"))
    )
    if feature.fields and feature.role is Role.ATTENTION and not reaches_kernel:
        raise TypeError(
            f"nothing gives the field {feature.fields[0].name} a meaning; "
            f"let {type(feature).__name__} pass it to the kernel, or refuse it"
        )
    return feature


def _in_order(fields: list[Field]) -> tuple[Field, ...]:
    fields.sort(key=lambda field: field.place)
    for place, field in enumerate(fields):
        if field.place != place:
            raise TypeError(f"the field {field.name} can't have place {field.place}; take {len(fields) - 1}")
    return tuple(fields)


FEATURES = tuple(sorted(_discover(), key=lambda feature: feature.stage))
FIELDS = _in_order([field for feature in FEATURES for field in feature.fields])
OWNERS = {field.name: feature for feature in FEATURES for field in feature.fields}
PARAMETERS = {parameter.name: parameter for feature in FEATURES for parameter in feature.parameters}
KEYWORDS = {keyword.name: keyword for feature in FEATURES for keyword in feature.keywords}
_TURNS = {feature: turn for turn, feature in enumerate(FEATURES)}
_ALWAYS = {OWNERS["seq_len"], OWNERS["precision"]}


@lru_cache(maxsize=64)
def switched_on(case: Fields) -> tuple[Feature, ...]:
    touched = {
        OWNERS[field.name] for field, value in zip(FIELDS, case, strict=True) if value != field.default
    }
    return tuple(
        sorted((feature for feature in touched | _ALWAYS if feature.is_on(case)), key=_TURNS.__getitem__)
    )


def in_force(case: Fields, claims: Claims) -> tuple[Feature, ...]:
    """Those that the case asks for, and those that the kernel always has."""
    asked, always = switched_on(case), always_on(claims)
    return tuple(sorted({*asked, *always}, key=_TURNS.__getitem__)) if always else asked


@lru_cache(maxsize=16)
def always_on(claims: Claims) -> tuple[Feature, ...]:
    return tuple(feature for feature in FEATURES if feature.is_always_on(claims))


def plain_arguments(case: Fields, claims: Claims = NO_CLAIMS) -> Arguments:
    """The arguments that need no drawing. One feature may imply another's, as a window does `causal`."""
    arguments: dict[str, Any] = {}
    for feature in in_force(case, claims):
        arguments.update(feature.arguments(case, claims))
    return arguments
