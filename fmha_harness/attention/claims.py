"""What a kernel claims: the features that its parameters name, and what `@kernel` declares."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fmha_harness.attention.allowances import ALLOWANCES
from fmha_harness.attention.precision.recipes import PER_TENSOR

Sizes = tuple[range, ...]
"""The sizes that a kernel takes. Empty for any."""
LIMITS = {
    "query_lens": "queries in a sequence",
    "key_lens": "keys in a sequence",
    "batches": "sequences in a batch",
    "heads": "query heads",
    "kv_heads": "KV heads",
    "group_sizes": "query heads for each KV head",
}
ASSUMPTIONS: dict[str, tuple[str, Any]] = {
    **{name: ("allows", (name,)) for name in ALLOWANCES},
    "contiguous": ("contiguous", True),
    "empty_rows": ("empty_rows", "undefined"),
    "finite_padding": ("finite_padding", True),
    "constant_lse": ("differentiable_lse", False),
    "top_left": ("alignment", "top_left"),
    "not_deterministic": ("deterministic", False),
    "bhsd": ("layout", "bhsd"),
    "bshd": ("layout", "bshd"),
    "narrow_softmax": ("level", "O2"),
    "fp16_sums": ("accumulator", "fp16"),
    "bf16_sums": ("accumulator", "bf16"),
}
"""The declarations that one case may take as made, by `-x-assume`: each is a keyword of `@kernel` with its
value."""


@dataclass(frozen=True, kw_only=True)
class Claims:
    features: tuple[str, ...] = ()
    """The contract's parameters that it names, in the contract's spelling."""
    required: tuple[str, ...] = ()
    """Those of them that have no default."""
    forms: tuple[str, ...] = ()
    """The libraries' own forms in which it takes some of them, each by its first name."""
    unknown: tuple[str, ...] = ()
    """Its other parameters, which are never passed."""
    layouts: tuple[str, ...] = ()
    precisions: tuple[str, ...] = ("fp16_fp32", "bf16")
    accumulator: str = "fp32"
    head_dims: tuple[tuple[int, int], ...] = ()
    """Pairs of d and dv. Empty for any."""
    page_sizes: tuple[int, ...] = ()
    query_lens: Sizes = ()
    key_lens: Sizes = ()
    batches: Sizes = ()
    heads: Sizes = ()
    kv_heads: Sizes = ()
    group_sizes: Sizes = ()
    devices: tuple[str, ...] = ()
    """torch's device types, in order of preference. Empty for the accelerator, or else the CPU."""
    tiles: tuple[int, ...] = ()
    deterministic: bool = True
    deterministic_backward: bool = True
    contiguous: bool = False
    propagates_nan: bool = False
    ignores_masked_nan: bool = False
    differentiable: bool = True
    backward: tuple[str, ...] | None = None
    """If its backward pass is a function of its own, the contract's parameters that this names."""
    gradient_tile: int | None = None
    """The backward pass adds so many rows or keys at a time to gradients that it keeps in the input type."""
    level: str = "O1"
    allows: tuple[str, ...] = ()
    kv_precisions: tuple[str, ...] = ()
    """Of a quantized cache beside a 16-bit Q."""
    own_formats: tuple[tuple[Any, ...], ...] = ()
    """The `CacheLimits` of those that the user defined."""
    quantizers: tuple[str, ...] = PER_TENSOR
    output: str = "bf16"
    """What 8-bit inputs give, unless the kernel fills `out` or the case says otherwise."""
    scales_weights: bool = False
    compiles: bool = False
    """It builds a kernel for each new combination of types, head shapes and features."""
    own_checks: bool = False
    """An `assert` or `raise` in its checks of its arguments is a limit, and not a failure."""
    read_conventions: bool = False
    """It is called through the wrapper that reading them gave."""
    is_declared: bool = True
    on: tuple[tuple[str, str, Any], ...] = ()
    """A device type, a field, and that field's value there."""
    declared: tuple[tuple[str, Any], ...] = ()
    """The features' own keywords of `@kernel`, each with as much of its value as is plain data."""
    objects: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Those values whole. They stay in the kernel's process."""

    def declares(self, keyword: str) -> Any:
        return next((value for name, value in self.declared if name == keyword), None)

    def on_device(self, device: str) -> Claims:
        changes = {name: value for where, name, value in self.on if where == device}
        return replace(self, **changes) if changes else self

    def assuming(self, names: Iterable[str]) -> Claims:
        """With these of the `ASSUMPTIONS` declared."""
        claims = self
        for keyword, value in map(ASSUMPTIONS.__getitem__, names):
            if keyword == "allows":
                claims = replace(claims, allows=tuple(dict.fromkeys((*claims.allows, *value))))
            elif keyword == "layout":
                claims = replace(claims, layouts=(value,))
            elif hasattr(claims, keyword):
                claims = replace(claims, **{keyword: value})
            else:
                claims = replace(claims, declared=tuple((dict(claims.declared) | {keyword: value}).items()))
        return claims

    def to_json(self) -> dict[str, Any]:
        limits = {name: [(r.start, r.stop, r.step) for r in getattr(self, name)] for name in LIMITS}
        return {name: value for name, value in vars(self).items() if name != "objects"} | limits

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Claims:
        limits = {name: tuple(range(*span) for span in data.get(name, ())) for name in LIMITS}
        fields: dict[str, Any] = {name: _frozen(value) for name, value in data.items()} | limits
        return cls(**fields)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
