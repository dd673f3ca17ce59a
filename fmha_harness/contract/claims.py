"""`@kernel`, and the claims that follow from it and from a kernel's signature."""

from __future__ import annotations

import inspect
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast, overload

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.cache_format import OWN, CacheFormat
from fmha_harness.attention.claims import Claims, Sizes
from fmha_harness.attention.features import FEATURES, KEYWORDS, PARAMETERS
from fmha_harness.attention.formats import KV_PRECISIONS, PRECISIONS
from fmha_harness.attention.precision.policies import LEVELS
from fmha_harness.attention.precision.recipes import PER_TENSOR, QUANTIZERS
from fmha_harness.contract.signature import ForeignSignature, claimed_parameters, form_of, named_parameters
from fmha_harness.errors import HarnessError, suggest

Function = TypeVar("Function", bound=Callable[..., Any])

__all__ = ["Claims", "Declaration", "declaration_of", "kernel", "near_misses"]

LAYOUT_PARAMETERS = {
    "bhsd": (),
    "bshd": (),
    "thd": ("cu_seqlens_q", "cu_seqlens_kv"),
    "paged": ("block_table", "kv_lens"),
}
_BY_DEVICE = ("accumulator", "level", "allows", "deterministic", "deterministic_backward", "gradient_tile")
"""These say how a result is judged, and not which cases run, so they may differ between devices."""
_ATTRIBUTE = "fmha_declaration"
BACKWARD_FIRST = ("do", "q", "k", "v", "out", "lse")


@dataclass(frozen=True)
class Declaration:
    claims: Claims
    refuses: Callable[[Any], str | None] | None = None
    unclaimed: tuple[str, ...] = ()
    backward: Callable[..., Any] | None = None


UNDECLARED = Declaration(Claims(own_checks=True, is_declared=False))

Limit = int | range | Iterable[int | range]


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(**declared: Any) -> Callable[[Function], Function]: ...
def kernel(
    function: Any = None,
    /,
    *,
    layout: str | Iterable[str] = (),
    precisions: str | Iterable[str] = Claims.precisions,
    accumulator: str = "fp32",
    head_dims: Iterable[int | tuple[int, int]] = (),
    page_sizes: Iterable[int] = (),
    query_lens: Limit = (),
    key_lens: Limit = (),
    batches: Limit = (),
    heads: Limit = (),
    kv_heads: Limit = (),
    group_sizes: Limit = (),
    devices: str | Iterable[str] = (),
    tiles: Iterable[int] = (),
    deterministic: bool = True,
    deterministic_backward: bool = True,
    contiguous: bool = False,
    propagates_nan: bool = False,
    ignores_masked_nan: bool = False,
    differentiable: bool = True,
    backward: Callable[..., Any] | None = None,
    gradient_tile: int | None = None,
    level: str = "O1",
    allows: str | Iterable[str] = (),
    kv_precisions: str | CacheFormat | Iterable[str | CacheFormat] = (),
    quantizers: str | Iterable[str] = PER_TENSOR,
    output: str = "bf16",
    scales_weights: bool = False,
    compiles: bool = False,
    own_checks: bool = False,
    read_conventions: bool = False,
    on: Mapping[str, Mapping[str, Any]] | None = None,
    refuses: Callable[[Any], str | None] | None = None,
    unclaims: str | Iterable[str] = (),
    **of_features: Any,
) -> Any:
    """Declares what a kernel's parameters can't say. The function itself is left as it is.

    The features add keywords of their own. The manual's table of declarations is made from these lines:

    layout: One or several; by default, what its parameters imply
    precisions: Also `fp32`, `fp16` (fp16 accumulation), `e4m3`, `e5m2`, `int8`, `hif8`
    accumulator: Or `fp16`, `bf16`
    head_dims: Sizes, or pairs `(d, dv)`
    page_sizes: Those that it takes
    query_lens, key_lens, batches, heads, kv_heads, group_sizes: Those that it takes: ints or ranges
    devices: torch's device types, in order of preference; by default the accelerator, else the CPU
    tiles: Tile sizes whose edges to try
    deterministic, deterministic_backward: Repeated calls give the same bits
    contiguous: It takes only contiguous tensors
    propagates_nan: A NaN query gives a NaN row
    ignores_masked_nan: NaN at a key that no row sees does not spread
    differentiable: autograd can go through it
    backward: For a kernel without autograd: `f(do, q, k, v, out, lse, ...)`, which returns dq, dk and dv
    gradient_tile: Gradients are summed in the input type, at least so many rows or keys at a time
    level: `"O2"` allows a 16-bit softmax. At `"OD"`, a bf16 kernel may round only its output
    allows: Its allowances, by name
    kv_precisions: Of a quantized cache beside a 16-bit Q: [formats](serving.md#cache-formats), ours by name
    quantizers: Those whose scales it can read
    output: What it returns for 8-bit inputs; or `fp16`
    scales_weights: It scales 8-bit weights up to at least half their range, and so may underflow less
    compiles: It compiles for each mix of type, head shape and features, so the search uses few
    own_checks: An `assert` or `raise` in its checks of its arguments is a limit, as it is without `@kernel`
    read_conventions: Its conventions are read by experiment, though its signature looks like the contract's
    on: By device type, other values for how it is judged: `{"cpu": {"level": "O2"}}`
    refuses: A function of the case: a reason to skip it, or `None`
    unclaims: Names of the contract that mean something else in this kernel
    """
    declared = {name: _plain_data(name, value) for name, value in of_features.items()}
    declared = {name: value for name, value in declared.items() if value != KEYWORDS[name].default}
    pairs = [(size, size) if isinstance(size, int) else size for size in _listed(head_dims)]
    own_formats = tuple(format for format in _listed(kv_precisions) if isinstance(format, CacheFormat))
    named_formats = [name for name in _listed(kv_precisions) if not isinstance(name, CacheFormat)]
    own_names = tuple(OWN + format.name for format in own_formats)
    if len(set(own_names)) < len(own_names):
        raise HarnessError("two of @kernel's kv_precisions have the same name; give each its own")
    claims = Claims(
        layouts=_names("layout", layout, LAYOUT_PARAMETERS),
        precisions=_names("precision", precisions, PRECISIONS),
        accumulator=_names("accumulator", accumulator, ("fp32", "fp16", "bf16"))[0],
        head_dims=tuple((d, dv) for d, dv in (_sizes("head_dims", pair) for pair in pairs)),
        page_sizes=_sizes("page_sizes", page_sizes),
        query_lens=_limit("query_lens", query_lens),
        key_lens=_limit("key_lens", key_lens),
        batches=_limit("batches", batches),
        heads=_limit("heads", heads),
        kv_heads=_limit("kv_heads", kv_heads),
        group_sizes=_limit("group_sizes", group_sizes),
        devices=tuple(map(str, _listed(devices))),
        tiles=_sizes("tiles", tiles),
        deterministic=bool(deterministic),
        deterministic_backward=bool(deterministic_backward),
        contiguous=bool(contiguous),
        propagates_nan=bool(propagates_nan),
        ignores_masked_nan=bool(ignores_masked_nan),
        differentiable=bool(differentiable),
        gradient_tile=None if gradient_tile is None else _sizes("gradient_tile", [gradient_tile])[0],
        level=_names("level", level, LEVELS)[0],
        allows=_names("allowance", allows, ALLOWANCES),
        kv_precisions=_names("KV precision", named_formats, KV_PRECISIONS) + own_names,
        own_formats=tuple(tuple(format.limits) for format in own_formats),
        quantizers=_names("quantizer", quantizers, QUANTIZERS),
        output=_names("output", output, ("bf16", "fp16"))[0],
        scales_weights=bool(scales_weights),
        compiles=bool(compiles),
        own_checks=bool(own_checks),
        read_conventions=bool(read_conventions),
        on=_by_device({} if on is None else on),
        declared=tuple(declared.items()),
        objects={name: of_features[name] for name in declared}
        | ({"kv_precisions": own_formats} if own_formats else {}),
    )
    spellings = [name for parameter in PARAMETERS.values() for name in parameter.names]
    unclaimed = _names("parameter to unclaim", unclaims, spellings) + tuple(_own_parameters(claims))
    if refuses is not None and not callable(refuses):
        raise HarnessError(f"@kernel's refuses must be a function of the case; got {refuses!r}")
    if backward is not None and not callable(backward):
        raise HarnessError(f"@kernel's backward must be a function (do, q, k, v, out, lse); got {backward!r}")
    if not claims.precisions:
        raise HarnessError(f"@kernel needs at least one precision; choose from {', '.join(PRECISIONS)}")

    def declare(target: Function) -> Function:
        if inspect.ismethod(target):  # such as `Function.apply`, which can't hold an attribute
            target = cast(Function, update_wrapper(partial(target), target))
        setattr(target, _ATTRIBUTE, Declaration(claims, refuses, unclaimed, backward))
        return target

    return declare if function is None else declare(function)


def declaration_names() -> list[str]:
    """The keywords of `@kernel`."""
    own = [p.name for p in inspect.signature(kernel).parameters.values() if p.kind is p.KEYWORD_ONLY]
    return [*own, *KEYWORDS]


def declared_claims(**declared: Any) -> Claims:
    """What these keywords of `@kernel` claim, apart from any signature."""
    declaration: Declaration = getattr(kernel(**declared)(lambda: None), _ATTRIBUTE)
    return declaration.claims


def as_declared(function: Callable[..., Any]) -> Declaration | None:
    """What `@kernel` says of it, apart from its signature. A class speaks for its `Function.apply`."""
    holders = (function, getattr(function, "__self__", None))
    return next(filter(None, (getattr(holder, _ATTRIBUTE, None) for holder in holders)), None)


def add_declaration(wrapper: Callable[..., Any], own: Declaration) -> None:
    """Puts what a function declares on top of the declaration of its wrapper, which keeps its layout."""
    found: Declaration = getattr(wrapper, _ATTRIBUTE)
    usual = vars(Claims())
    changes = {name: value for name, value in vars(own.claims).items() if value != usual[name]}
    changes |= {
        "layouts": found.claims.layouts,
        "read_conventions": True,
        "allows": tuple(dict.fromkeys(found.claims.allows + own.claims.allows)),
        "declared": tuple(dict(found.claims.declared + own.claims.declared).items()),
        "objects": {**found.claims.objects, **own.claims.objects},
    }
    both = [refuses for refuses in (found.refuses, own.refuses) if refuses]

    def refusal(case: Any) -> str | None:
        return next(filter(None, (refuses(case) for refuses in both)), None)

    setattr(wrapper, _ATTRIBUTE, Declaration(replace(found.claims, **changes), refusal if both else None))


def declaration_of(function: Callable[..., Any]) -> Declaration:
    """The decorator's declaration, or the default one, completed from the signature."""
    declared: Declaration = as_declared(function) or UNDECLARED
    claimed = claimed_parameters(function, declared.unclaimed)
    own = {p.name: p for p in named_parameters(function) if p.name in _own_parameters(declared.claims)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
    for name in set() if takes_any else _own_parameters(declared.claims) - own.keys():
        fix = suggest(name, [parameter.name for parameter in named_parameters(function)])
        raise HarnessError(f"@kernel's vary names {name!r}, but it has no such parameter; {fix}")
    others = [p for p in named_parameters(function) if p not in claimed.values() and p.name not in own]
    for parameter in others:
        if parameter.default is parameter.empty:
            raise ForeignSignature(f"its parameter {parameter.name!r} {_fix(parameter.name, declared)}")
    features = tuple(
        dict.fromkeys([*claimed, *(["causal"] if declared.claims.declares("always_causal") else [])])
    )
    implied = next((name for name in ("paged", "thd") if LAYOUT_PARAMETERS[name][0] in features), "bhsd")
    layouts = declared.claims.layouts or (implied,)
    for layout in layouts:
        if missing := [name for name in LAYOUT_PARAMETERS[layout] if name not in features]:
            error = HarnessError if declared.claims.layouts else ForeignSignature
            raise error(f"the layout {layout!r} needs parameters named {' and '.join(missing)}")
    claims = replace(
        declared.claims,
        features=features,
        required=tuple(
            name for name, parameter in (claimed | own).items() if parameter.default is parameter.empty
        ),
        unknown=tuple(parameter.name for parameter in others),
        layouts=layouts,
        backward=_named_by(declared.backward, function, claimed)
        if declared.backward
        else declared.claims.backward,
        forms=tuple(
            form.names[0]
            for name, p in claimed.items()
            if (form := form_of(PARAMETERS[name], p.name, p.default))
        ),
    )
    return replace(declared, claims=claims)


def near_misses(function: Callable[..., Any]) -> list[str]:
    """Warnings about optional parameters that look like the contract's, and so would go untested."""
    declaration = declaration_of(function)
    unclaimed = [name for name in PARAMETERS if name not in declaration.claims.features]
    names = [name for name in declaration.claims.unknown if name not in (*declaration.unclaimed, *PARAMETERS)]
    matches = ((name, get_close_matches(name, unclaimed, 1, 0.7)) for name in names)
    return [
        f"the parameter {name!r} is not tested; did you mean {near[0]!r}?" for name, near in matches if near
    ]


def _named_by(
    backward: Callable[..., Any], function: Callable[..., Any], claimed: Mapping[str, inspect.Parameter]
) -> tuple[str, ...]:
    """Those of the kernel's features that its backward function takes too."""
    parameters, count = list(inspect.signature(backward).parameters.values()), len(BACKWARD_FIRST)
    if sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) < count:
        raise HarnessError(f"@kernel's backward must begin with the parameters {', '.join(BACKWARD_FIRST)}")
    known = [*(p.name for p in named_parameters(function)), "dlse"]
    for p in parameters[count:]:
        if p.default is p.empty and p.name not in known and p.kind is not p.VAR_KEYWORD:
            fix = suggest(p.name, known)
            raise HarnessError(f"@kernel's backward needs {p.name!r}, which the kernel does not have; {fix}")
    names, takes_any = (
        {p.name for p in parameters[count:]},
        parameters[-1].kind is inspect.Parameter.VAR_KEYWORD,
    )
    return tuple(name for name, p in claimed.items() if takes_any or p.name in names)


def _own_parameters(claims: Claims) -> set[str]:
    return {name for feature in FEATURES for name in feature.own_parameters(claims)}


def _fix(name: str, declared: Declaration) -> str:
    if name in declared.unclaimed:
        return "is unclaimed, so it needs a default"
    if name in PARAMETERS:
        return f"needs a default, or beside it parameters named {' and '.join(PARAMETERS[name].beside)}"
    return f"needs a default, or a known name; {suggest(name, PARAMETERS)}"


def _plain_data(name: str, value: Any) -> Any:
    if name not in KEYWORDS:
        raise HarnessError(f"@kernel has no {name!r}; {suggest(name, declaration_names())}")
    try:
        return KEYWORDS[name].check(value)
    except ValueError as wanted:
        raise HarnessError(f"@kernel's {name} must be {wanted}; got {reprlib.repr(value)}") from None


def _limit(name: str, values: Any) -> Sizes:
    spans = [values] if isinstance(values, range) else _listed(values)
    spans = [range(span, span + 1) if type(span) is int else span for span in spans]
    if not all(isinstance(span, range) and span and span.start >= 0 and span.step > 0 for span in spans):
        raise HarnessError(
            f"@kernel's {name} must be whole numbers or rising ranges of "
            "them, as in (1, range(16, 129, 16)); "
            f"got {reprlib.repr(values)}"
        )
    return tuple(spans)


def _by_device(on: Any) -> tuple[tuple[str, str, Any], ...]:
    if not isinstance(on, Mapping) or not all(isinstance(changes, Mapping) for changes in on.values()):
        raise HarnessError(f"@kernel's on must look like {{'cpu': {{'level': 'O2'}}}}; got {on!r}")
    entries = []
    for device, changes in on.items():
        for name in changes:
            if name not in _BY_DEVICE:
                raise HarnessError(f"@kernel's on can't set {name!r}; {suggest(str(name), _BY_DEVICE)}")
        checked = declared_claims(**changes)
        entries += [(str(device), name, getattr(checked, name)) for name in changes]
    return tuple(entries)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _names(what: str, values: Any, known: Collection[str]) -> tuple[str, ...]:
    names = tuple(_listed(values))
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise HarnessError(f"@kernel knows no {what} {name!r}; {suggest(name, known)}")
    return names


def _sizes(what: str, values: Any) -> tuple[int, ...]:
    sizes = tuple(_listed(values))
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise HarnessError(f"@kernel's {what} must be whole numbers above 0; got {values!r}")
    return sizes
