"""All that can be said of a feature of attention. Each file in features/ overrides what concerns it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Keyword,
    Mistake,
    Parameter,
    Setting,
    Size,
    Tensor,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import Cache, CallView, DrawView, ProblemView, ScoreError, TrialView, Values


class Role(Enum):
    ATTENTION = auto()
    """It changes what a kernel is given, or what it must do."""
    SHAPE = auto()
    BINARY = auto()
    """It steers NVIDIA's binary, and means nothing to the oracle."""
    RUN = auto()


class Feature:
    name: str
    stage: float
    """Features act in this order: the inputs from 10, scores from 20, masks from 30, the softmax from 40,
    the layout from 50, and promises about calls from 60."""
    role = Role.ATTENTION
    fields: tuple[Field, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    keywords: tuple[Keyword, ...] = ()
    on_if_required = False
    """Whether a kernel whose first parameter has no default gets it in every case, and never the value
    off."""

    # Cases

    @cached_property
    def off(self) -> Setting:
        return {field.name: field.default for field in self.fields}

    def is_on(self, case: Fields) -> bool:
        return any(case[field.place] != field.default for field in self.fields)

    def is_claimed(self, claims: Claims) -> bool:
        return self.key in claims.features

    def is_always_on(self, claims: Claims) -> bool:
        """Whether the kernel has it even in a case that does not ask for it."""
        declared = any(claims.declares(keyword.name) for keyword in self.keywords)
        return declared or (self.on_if_required and self.key in claims.required)

    def own_parameters(self, claims: Claims) -> list[str]:
        """Parameters of the kernel's that the contract lacks, and that this feature passes."""
        return []

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        """Those that need no drawing. The methods from here on are called only where it is in force."""
        return {}

    def needs(self, case: Fields) -> list[str]:
        """The parameters that a kernel must name."""
        return [*(p.name for p in self.parameters if p.axes), *self.arguments(case, NO_CLAIMS)]

    def given(self, case: Fields, claims: Claims) -> list[str]:
        """The parameters that get a value, if the kernel names them."""
        return [*(parameter.name for parameter in self.parameters), *self.needs(case)]

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        return None

    # Searching and shrinking

    sizes: tuple[Size, ...] = ()

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        """Settings that turn it on and are worth trying. `wide` asks for more."""
        return []

    def choices(self, claims: Claims, wide: bool) -> list[Setting]:
        return self.values(claims, wide) if self.is_claimed(claims) else []

    def coincidences(self, case: Fields) -> list[Setting]:
        """Changes to its setting in this case, which a kernel's shortcut may test for, or just miss."""
        return []

    def counts(self, case: Fields) -> list[int]:
        """Its numbers against which the search draws lengths: a kernel may divide the keys by them."""
        return [value for size in self.sizes if size.counts_keys and (value := size.read(case))]

    def specials(self, claims: Claims) -> list[Setting]:
        """Whole cases that are too particular to be crossed with the rest."""
        return []

    def has_effect(self, case: Fields) -> bool:
        """Whether the answer to a case of this size would be another without the feature."""
        return self.is_on(case)

    def simpler(self, case: Fields) -> Iterable[Setting]:
        """Steps between the case's setting and off."""
        return ()

    # Inputs

    def draw(self, draw: DrawView) -> Arguments:
        """Its tensors, for one group of sequences. Those without the axis `b` serve all groups."""
        return {}

    def draw_values(self, draw: DrawView, build: Callable[[DrawView], Values]) -> Values:
        """Q, K and V, given the probe's way to build them."""
        return build(draw)

    def share_across_sequences(self, draws: Sequence[DrawView], values: Sequence[Values]) -> None:
        """Makes, in place, what several sequences must have in common."""

    # Arithmetic. The methods are called where `key` is among the arguments.

    hides = False
    """Whether hiding keys is all that it does."""

    @cached_property
    def key(self) -> str | None:
        return self.parameters[0].name if self.parameters else None

    def transform_qk(self, q: Tensor, k: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        """What is multiplied in place of a group's Q and K: an orthogonal map of each row, in float64."""
        return q, k

    def undoing(self, arguments: Arguments) -> Arguments:
        """Those under which `transform_qk` is the inverse."""
        return arguments

    def score(self, scores: Tensor, tile: Tile) -> Tensor:
        """Element by element. A score of -inf hides its key."""
        return scores

    def span(self, tile: Tile) -> tuple[Tensor | None, Tensor | None]:
        """The first and the last key that each row may see."""
        return None, None

    def visible(self, tile: Tile) -> Tensor | None:
        """For a mask that is no span."""
        return None

    def extra_logit(self, tile: Tile) -> Tensor | None:
        """One more term of the softmax's denominator, which has no value."""
        return None

    # The bound

    def operand_roundings(self, arguments: Arguments) -> int:
        """How often it lets a kernel round each of q and k to the input type."""
        return 0

    def widen(self, error: ScoreError, before: Tensor, tile: Tile) -> None:
        """Carries the errors of the scores `before` through `score`. The rounding of the last is added
        later."""

    def curvature(self, arguments: Arguments) -> float:
        """How much the slope of `score` can change for an error of 1 in its result."""
        return 0.0

    def clusters_weights(self, arguments: Arguments) -> bool:
        """If so, a row's weights may well all round one way."""
        return False

    # Calls

    def cache(self, call: CallView) -> Cache | None:
        """Where each key is kept, if K and V are not simply laid out as Q is."""
        return None

    def arrange(self, call: CallView) -> None:
        """Last changes to the arguments of a call."""

    def review(self, outputs: list[Any], trial: TrialView) -> list[Any]:
        """What is compared, given what was read from the kernel."""
        return outputs

    expects_error = False
    """Whether the kernel must raise an exception, and not answer."""

    def verify(self, trial: TrialView) -> str | None:
        """Holds a kernel that has just been right to a further promise, and says how that was broken."""
        return None

    # Diagnosis

    def mistakes(self, problem: ProblemView) -> Iterable[Mistake]:
        return ()

    def but(self, **replaced: Any) -> Feature:
        other = copy.copy(self)
        vars(other).update(replaced)
        return other

    def overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Feature, method)


NO_CLAIMS = Claims()
