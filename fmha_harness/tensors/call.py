"""A call of attention as its user gives it, and the checks of each argument by itself."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES, KEYWORDS, PARAMETERS
from fmha_harness.attention.parts import Arguments
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.contract.claims import declaration_names, declared_claims
from fmha_harness.contract.signature import form_of
from fmha_harness.errors import HarnessError, suggest
from fmha_harness.oracle.inputs import draw_inputs
from fmha_harness.oracle.probes import all_probes
from fmha_harness.oracle.problem import resolve_case

SPELLINGS = {spelling: p.name for p in PARAMETERS.values() for spelling in (*p.spellings, p.name)}
_OF_FORMS = {name: p for p in PARAMETERS.values() for form in p.forms for name in form.names}
_DECLARATIONS = {*declaration_names()} - {"layout", "allows", "empty_rows", "score_mod", "mask_mod"}
"""The others are arguments in their own right."""
_OWNERS = {parameter.name: feature for feature in FEATURES for parameter in feature.parameters}


class ArgumentError(HarnessError, TypeError, ValueError):
    """The call has no right answer. That is no verdict on the kernel, and so no AssertionError."""


class MalformedResult(ArgumentError):
    """The inputs fit together, but the result has another type or shape than they call for."""


class NotUnderstood(ArgumentError):
    """An argument may change the answer in a way that the contract does not know."""


class NotVerified(HarnessError, AssertionError):
    """Nothing is wrong as far as can be told, but a wrong result would have passed too."""


@dataclass(frozen=True, kw_only=True)
class UserCall:
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None = None
    layout: str = "bhsd"
    features: Arguments = field(default_factory=dict)
    """Those that are on, in the contract's spelling."""
    allows: tuple[str, ...] = ()
    empty_rows: str = "zeros"
    claims: Claims = field(default_factory=Claims)
    """Of a declared kernel: its level, accumulator and variants."""


def read_declarations(keywords: Mapping[str, Any]) -> tuple[Claims, dict[str, Any]]:
    """The claims that the keywords of `@kernel` among them make, and the other keywords."""
    declared = {n: v for n, v in keywords.items() if n in _DECLARATIONS and not isinstance(v, Tensor)}
    try:
        claims = declared_claims(**declared)
    except HarnessError as error:
        raise ArgumentError(str(error)) from None
    return claims, {name: value for name, value in keywords.items() if name not in declared}


def switched_on(features: Mapping[str, Any]) -> dict[str, Any]:
    """By their names in the contract, and without those whose value means off."""
    found: dict[str, Any] = {}
    for spelling, given in features.items():
        value = given.item() if isinstance(given, np.generic) else given
        if spelling not in SPELLINGS and spelling not in _OF_FORMS:
            raise ArgumentError(f"attention has no feature {spelling!r}; {_fix(spelling)}")
        name = SPELLINGS.get(spelling) or _OF_FORMS[spelling].name
        if spelling in _OF_FORMS and value is not None:
            form = form_of(_OF_FORMS[spelling], spelling, value)
            if form is None:
                raise NotUnderstood(
                    f"{spelling} is {describe(value)}, which has no known meaning; give `{name}`"
                )
            is_count, value = isinstance(value, int), form.decode(value)
            if is_count and value and not all(features.get(n, True) for n in PARAMETERS["causal"].names):
                raise NotUnderstood(
                    f"without a causal mask, libraries read {spelling} in different ways; give `{name}`"
                )
        if spelling == "attn_mask" and isinstance(value, Tensor) and value.is_floating_point():
            name = "bias"  # as in torch
        if _is_off(name, value):
            continue
        if name in found:
            raise ArgumentError(f"{spelling} is another name for {name}, which is given too; drop one")
        found[name] = value
    return found


def _fix(spelling: str) -> str:
    if spelling in ("atol", "rtol"):
        return "there is no tolerance to choose, since each element has a bound of its own"
    return suggest(
        spelling, [*SPELLINGS, *_OF_FORMS, *sorted(_DECLARATIONS), "layout", "lse", "allows", "empty_rows"]
    )


def _is_off(name: str, value: object) -> bool:
    if isinstance(value, tuple | list):
        return name == "window" and tuple(value) in ((None, None), (-1, -1))
    return value is None or (isinstance(value, Real) and value == 0 and name != "scale")


def read_allows(allows: str | Iterable[str] | None) -> tuple[str, ...]:
    if not isinstance(allows, Iterable | None):
        raise ArgumentError(f"allows is {describe(allows)}, but should be names from {', '.join(ALLOWANCES)}")
    names = (allows,) if isinstance(allows, str) else tuple(allows or ())
    for name in names:
        if not isinstance(name, str) or name not in ALLOWANCES:
            raise ArgumentError(f"allows has {name!r}, which is not known; {suggest(name, ALLOWANCES)}")
    return names


def read_empty_rows(value: str) -> str:
    try:
        return str(KEYWORDS["empty_rows"].check(value))
    except ValueError as error:
        raise ArgumentError(f"empty_rows is {describe(value)}, but should be {error}") from None


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    is_plain = isinstance(value, Real | str | None) or (
        isinstance(value, tuple | list) and all(isinstance(part, Real | None) for part in value)
    )
    return repr(value)[:80] if is_plain else f"a {type(value).__name__}"


def require(holds: object, name: str, value: object, wanted: str) -> None:
    if not holds:
        is_result = name in ("out", "lse", "the output")
        error = MalformedResult if is_result else NotUnderstood if name in PARAMETERS else ArgumentError
        raise error(f"{name} is {describe(value)}, but should be {wanted}")


def require_values(name: str, value: Any) -> None:
    require(isinstance(value, Tensor), name, value, "a torch tensor")
    if value.is_nested or value.is_meta or value.layout != torch.strided:
        raise ArgumentError(
            f"{name} is a nested, sparse or meta tensor, but should be a dense one with values"
        )
    try:
        value.data_ptr()
    except RuntimeError:
        raise ArgumentError(f"{name} has no values of its own, as under vmap or a tracer") from None


def read_tensor(name: str, value: Any, device: torch.device | None) -> Tensor:
    """Detached, and where the oracle works: on a GPU that has float64, or else on the CPU."""
    require_values(name, value)
    require(
        device in (None, value.device), name, value, f"on the device of q, {device}, not on {value.device}"
    )
    tensor: Tensor = value.detach()
    return tensor if tensor.device.type == "cuda" else tensor.cpu()


def read_number(name: str, value: Any) -> float:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    require(isinstance(number, Real) and not isinstance(number, bool), name, value, "a number")
    require(math.isfinite(number), name, value, "finite")
    return float(number)


def read_feature(name: str, value: Any, device: torch.device) -> Any:
    """A value of the kind that the oracle itself would pass."""
    example = _examples(_OWNERS[name].name).get(name)
    if isinstance(example, Tensor):
        tensor = read_tensor(name, value, device)
        wanted = _kind(example)
        hint = "; a mask that is added to the scores is a `bias`" if name == "mask" else ""
        require(_kind(tensor) == wanted, name, value, f"a tensor of {wanted}{hint}")
        return tensor
    if isinstance(example, bool):
        require(isinstance(value, Integral) and value == 1, name, value, "True or False")
        return True
    if isinstance(example, int):
        require(_is_count(value), name, value, "a whole number above 0")
        return int(value)
    if isinstance(example, float):
        require(read_number(name, value) > 0, name, value, "above 0")
        return float(value)
    if isinstance(example, tuple):
        is_right = isinstance(value, tuple | list) and len(value) == len(example)
        wanted = f"{len(example)} whole numbers from 0 up, with None for no limit"
        require(is_right and all(part is None or _is_count(part) for part in value), name, value, wanted)
        return tuple(None if part is None else int(part) for part in value)
    if not callable(example):
        raise ArgumentError(f"{name} can't be checked on a user's tensors; leave it out")
    require(callable(value), name, value, "a function")
    return value


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 1 << 62


def _kind(tensor: Tensor) -> str:
    if tensor.is_floating_point() or tensor.is_complex():
        return "complex numbers" if tensor.is_complex() else "floats"
    return "booleans" if tensor.dtype == torch.bool else "integers"


@cache
def _examples(feature_name: str) -> Arguments:
    feature = next(feature for feature in FEATURES if feature.name == feature_name)
    claims = Claims(features=tuple(p.name for p in feature.parameters), layouts=("bhsd",))
    settings = feature.values(claims, False)
    if not settings:
        return {}
    case = FmhaArgs(seq_len=2, min_seq_len=2, **settings[0])
    with torch.device("cpu"):
        inputs = draw_inputs(resolve_case(case, claims, torch.device("cpu")), all_probes()["noise"])
    return inputs.batches[0].arguments
