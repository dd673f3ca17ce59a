"""What a kernel claims: the features that its parameters name, and what `@kernel` declares."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from difflib import get_close_matches
from typing import Any, TypeVar, overload

from fmha_harness.attention.precision.policies import LEVELS
from fmha_harness.attention.precision.recipes import PER_TENSOR, QUANTIZERS
from fmha_harness.errors import HarnessError, suggest

Function = TypeVar("Function", bound=Callable[..., Any])

OFF: dict[str, Any] = {
    "scale": None,
    "softcap": None,
    "alibi_slopes": None,
    "causal": False,
    "window": None,
    "chunk_size": None,
    "mask": None,
    "sinks": None,
    "cu_seqlens_q": None,
    "cu_seqlens_kv": None,
    "block_table": None,
    "kv_lens": None,
    "q_scale": 1.0,
    "k_scale": 1.0,
    "v_scale": 1.0,
    "scale_block": None,
    "dropout_p": 0.0,
    "dropout_seed": 0,
    "out": None,
    "return_lse": False,
}
"""The contract's parameters, each with the value that turns its feature off."""

LAYOUT_PARAMETERS = {
    "bhsd": (),
    "bshd": (),
    "thd": ("cu_seqlens_q", "cu_seqlens_kv"),
    "paged": ("block_table", "kv_lens"),
}
PRECISIONS = ("fp16_fp32", "bf16", "fp32", "fp16", "e4m3", "e5m2", "int8", "hif8")
KV_PRECISIONS = ("e4m3", "int8", "int4")
_BY_DEVICE = ("accumulator", "level", "deterministic", "deterministic_backward", "gradient_tile")
"""These say how a result is judged, and not which cases run, so they may differ between devices."""
_ATTRIBUTE = "fmha_declaration"


@dataclass(frozen=True, kw_only=True)
class Claims:
    features: tuple[str, ...] = ()
    layouts: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("fp16_fp32", "bf16")
    accumulator: str = "fp32"
    head_dims: tuple[tuple[int, int], ...] = ()
    """Pairs of d and dv. Empty for any."""
    page_sizes: tuple[int, ...] = ()
    devices: tuple[str, ...] = ()
    """torch's device types, in order of preference. Empty for the accelerator, or else the CPU."""
    tiles: tuple[int, ...] = ()
    deterministic: bool = True
    deterministic_backward: bool = True
    contiguous: bool = False
    propagates_nan: bool = False
    ignores_masked_nan: bool = False
    differentiable: bool = True
    gradient_tile: int | None = None
    """The backward pass adds so many rows or keys at a time to gradients that it keeps in the input type."""
    level: str = "O1"
    kv_precisions: tuple[str, ...] = ()
    """Of a quantized cache beside a 16-bit Q."""
    quantizers: tuple[str, ...] = PER_TENSOR
    output: str = "bf16"
    """What 8-bit inputs give, unless the kernel fills `out` or the case says otherwise."""
    scales_weights: bool = False
    compiles: bool = False
    """It builds a kernel for each new combination of types, head shapes and features."""
    on: tuple[tuple[str, str, Any], ...] = ()
    """A device type, a field, and that field's value there."""

    def on_device(self, device: str) -> Claims:
        changes = {name: value for where, name, value in self.on if where == device}
        return replace(self, **changes) if changes else self

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Claims:
        return cls(**{name: _frozen(value) for name, value in data.items()})


@dataclass(frozen=True)
class Declaration:
    claims: Claims
    refuses: Callable[[Any], str | None] | None = None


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
    devices: str | Iterable[str] = (),
    tiles: Iterable[int] = (),
    deterministic: bool = True,
    deterministic_backward: bool = True,
    contiguous: bool = False,
    propagates_nan: bool = False,
    ignores_masked_nan: bool = False,
    differentiable: bool = True,
    gradient_tile: int | None = None,
    level: str = "O1",
    kv_precisions: str | Iterable[str] = (),
    quantizers: str | Iterable[str] = PER_TENSOR,
    output: str = "bf16",
    scales_weights: bool = False,
    compiles: bool = False,
    on: Mapping[str, Mapping[str, Any]] | None = None,
    refuses: Callable[[Any], str | None] | None = None,
    **unknown: Any,
) -> Any:
    """Declares what a kernel's parameters can't say. The function itself is left as it is."""
    for name in unknown:
        known = [p.name for p in inspect.signature(kernel).parameters.values() if p.kind is p.KEYWORD_ONLY]
        raise HarnessError(f"@kernel has no {name!r}; {suggest(name, known)}")
    pairs = [(size, size) if isinstance(size, int) else size for size in _listed(head_dims)]
    claims = Claims(
        layouts=_names("layout", layout, LAYOUT_PARAMETERS),
        precisions=_names("precision", precisions, PRECISIONS),
        accumulator=_names("accumulator", accumulator, ("fp32", "fp16", "bf16"))[0],
        head_dims=tuple((d, dv) for d, dv in (_sizes("head_dims", pair) for pair in pairs)),
        page_sizes=_sizes("page_sizes", page_sizes),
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
        kv_precisions=_names("KV precision", kv_precisions, KV_PRECISIONS),
        quantizers=_names("quantizer", quantizers, QUANTIZERS),
        output=_names("output", output, ("bf16", "fp16"))[0],
        scales_weights=bool(scales_weights),
        compiles=bool(compiles),
        on=_by_device({} if on is None else on),
    )
    if not claims.precisions:
        raise HarnessError(f"@kernel needs at least one precision; choose from {', '.join(PRECISIONS)}")

    def declare(target: Function) -> Function:
        setattr(target, _ATTRIBUTE, Declaration(claims, refuses))
        return target

    return declare if function is None else declare(function)


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those after q, k and v. `**kwargs` claims nothing."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise HarnessError(
            "its signature can't be read; wrap it: def attention(q, k, v, scale): ..."
        ) from None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(positional) < 3:
        raise HarnessError("its first three parameters must be q, k and v")
    return [p for p in parameters[3:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def declaration_of(function: Callable[..., Any]) -> Declaration:
    """The decorator's declaration, or the default one, completed from the signature."""
    declared: Declaration = getattr(function, _ATTRIBUTE, Declaration(Claims()))
    parameters = named_parameters(function)
    for parameter in parameters:
        if parameter.name not in OFF and parameter.default is parameter.empty:
            name = parameter.name
            raise HarnessError(
                f"its parameter {name!r} needs a default, or a known name; {suggest(name, OFF)}"
            )
    features = tuple(parameter.name for parameter in parameters if parameter.name in OFF)
    implied = next((name for name in ("paged", "thd") if LAYOUT_PARAMETERS[name][0] in features), "bhsd")
    layouts = declared.claims.layouts or (implied,)
    for layout in layouts:
        if missing := [name for name in LAYOUT_PARAMETERS[layout] if name not in features]:
            raise HarnessError(f"the layout {layout!r} needs parameters named {' and '.join(missing)}")
    return replace(declared, claims=replace(declared.claims, features=features, layouts=layouts))


def near_misses(function: Callable[..., Any]) -> list[str]:
    """Warnings about optional parameters that look like the contract's, and so would go untested."""
    names = [parameter.name for parameter in named_parameters(function)]
    unclaimed = [name for name in OFF if name not in names]
    matches = ((name, get_close_matches(name, unclaimed, 1, 0.7)) for name in names if name not in OFF)
    return [
        f"the parameter {name!r} is not tested; did you mean {near[0]!r}?" for name, near in matches if near
    ]


def _by_device(on: Any) -> tuple[tuple[str, str, Any], ...]:
    if not isinstance(on, Mapping) or not all(isinstance(changes, Mapping) for changes in on.values()):
        raise HarnessError(f"@kernel's on must look like {{'cpu': {{'level': 'O2'}}}}; got {on!r}")
    entries = []
    for device, changes in on.items():
        for name in changes:
            if name not in _BY_DEVICE:
                raise HarnessError(f"@kernel's on can't set {name!r}; {suggest(str(name), _BY_DEVICE)}")
        checked = declaration_of(kernel(**changes)(lambda q, k, v: None)).claims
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


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
