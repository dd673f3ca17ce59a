"""The types of the inputs and the output, and how 8-bit inputs are scaled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fmha_harness.attention.cache_format import OWN, CacheLimits
from fmha_harness.attention.caches import cache_limits
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import NO_CLAIMS, Feature
from fmha_harness.attention.features.paging import is_paged, page_size
from fmha_harness.attention.format import BLOCK_QUANTIZERS, Format
from fmha_harness.attention.formats import FORMATS, KV_PRECISIONS, cache_name, input_format, is_quantized
from fmha_harness.attention.parts import (
    Field,
    Fields,
    Parameter,
    Setting,
    each,
    first_reason,
)
from fmha_harness.attention.precision.recipes import PER_TENSOR, QUANTIZERS, find_recipe
from fmha_harness.attention.spelling import (
    Choice,
    Name,
    Real,
)
from fmha_harness.errors import suggest

PRECISION = Choice(**{name: flag for format in FORMATS.values() for name, flag in format.precisions.items()})


class _CacheChoice(Choice):
    """Ours have a flag each. A user's own format is named after `-x-kv-own`."""

    _FLAG, _NAME = "-x-kv-own", Name("", "")

    def check(self, value: Any) -> str:
        is_own = isinstance(value, str) and value.startswith(OWN)
        return self._NAME.check(value) if is_own else super().check(value)

    def render(self, value: str) -> list[str]:
        return [self._FLAG, value.removeprefix(OWN)] if value.startswith(OWN) else super().render(value)

    def valued_flags(self) -> Mapping[str, Callable[[str], Any]]:
        return {self._FLAG: lambda name: OWN + self._NAME.check(name)}


_CACHE = _CacheChoice("kv_", **{name: f"-x-kv-{name.replace('_', '-')}" for name in KV_PRECISIONS})


def precision_run(case: Fields, claims: Claims) -> str:
    """A kernel that accumulates in fp32 runs `fp16` cases too, and is held to its tighter bound."""
    if case.precision.startswith("e4m3"):
        return "e4m3"
    return "fp16_fp32" if case.precision == "fp16" and "fp16_fp32" in claims.precisions else case.precision


def wide_format(case: Fields, claims: Claims) -> Format:
    """The format of the output, and of the values before any quantizing."""
    format = input_format(case.precision)
    return format if format.bits > 8 else FORMATS[case.output_precision or claims.output]


def _formats_for(quantizer: str) -> list[str]:
    """The usual one comes first."""
    return [name for name, format in FORMATS.items() if quantizer in format.quantizers] or ["e4m3"]


def _known_recipe(case: Fields) -> None:
    find_recipe(case.recipe)


def _known_quantizer(case: Fields) -> str | None:
    if case.quantizer in QUANTIZERS:
        return None
    return f"quantizer={case.quantizer!r} is not known; {suggest(case.quantizer, QUANTIZERS)}"


class Precision(Feature):
    name, stage = "precision", 1
    fields = (
        Field(5, "precision", PRECISION, "fp16"),
        Field(24, "output_precision", Choice("out_", fp16="-fp16-output", bf16="-bf16-output")),
        Field(30, "scale_softmax", Real("-scale-softmax", "scale_softmax")),
        Field(68, "recipe", Name("-x-recipe", "recipe_"), one_of=("scaling",), check=_known_recipe),
        Field(69, "quantizer", Name("-x-quantizer", "quant_"), check=_known_quantizer),
        Field(70, "kv_precision", _CACHE, one_of=("scaling",)),
    )
    parameters = (
        Parameter("q_scale", "What an 8-bit `q` is multiplied by to decode it", off=1.0),
        Parameter(
            "k_scale", "Likewise for `k`: a float, or as `kv_scales` says", off=1.0, tensor_if="kv_scales"
        ),
        Parameter("v_scale", "Likewise for `v`", off=1.0, tensor_if="kv_scales"),
        Parameter(
            "k_block_scales",
            "For NVFP4 and MXFP4: shaped as `k`, with a scale for each block of channels along the last axis",
        ),
        Parameter("v_block_scales", "Likewise for `v`"),
        Parameter("scale_block", "How many elements share a scale, where the scales are tensors"),
    )

    def is_on(self, case: Fields) -> bool:
        return True

    def is_claimed(self, claims: Claims) -> bool:
        return True

    def needs(self, case: Fields) -> list[str]:
        """Those of V are left to `refusal`, since V may be a part of K."""
        if not is_quantized(case):
            return []
        of_q = ["q_scale"] if input_format(case.precision).bits == 8 else []
        by_blocks = ["scale_block"] if case.quantizer in BLOCK_QUANTIZERS else []
        return [*of_q, *_scales("k", cache_limits(case, NO_CLAIMS)), *by_blocks]

    def given(self, case: Fields, claims: Claims) -> list[str]:
        return [*self.needs(case), *(name for of in "kv" for name in _scales(of, cache_limits(case, claims)))]

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        """Each precision, each format of the cache beside each 16-bit Q, and each quantizer once."""
        settings = each("precision", *claims.precisions)
        half = [precision for precision in claims.precisions if "16" in precision]
        settings += [{"precision": q, "kv_precision": cache} for cache in claims.kv_precisions for q in half]
        for quantizer in claims.quantizers:
            precision = _formats_for(quantizer)[0]
            if quantizer != "current" and precision in claims.precisions:
                settings.append({"precision": precision, "quantizer": quantizer})
        return settings

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        if precision_run(case, claims) not in claims.precisions:
            return f"it does not declare {case.precision}"
        cache = cache_limits(case, claims)
        if "k_block_scales" in claims.required and not (cache and cache.has_block_scales):
            return "it needs k_block_scales, which this cache does not have"
        if is_quantized(case):
            return first_reason(*_quantized_limits(case, claims))
        return first_reason(
            (
                case.output_precision not in (None, wide_format(case, claims).name),
                "only 8-bit inputs have an output type of their own",
            ),
            (case.quantizer, "a quantizer needs an 8-bit precision or a kv_precision"),
        )


def _scales(tensor: str, cache: CacheLimits | None) -> list[str]:
    kinds = {"scale": cache.has_scale, "block_scales": cache.has_block_scales} if cache else {}
    return [f"{tensor}_{kind}" for kind in kinds if kinds[kind]]


def _format_limits(case: Fields, claims: Claims, cache: CacheLimits) -> list[tuple[object, str]]:
    dims, is_shared = (case.head_dim, case.head_dim_v or case.head_dim), claims.declares("shared_kv")
    needed = [name for tensor in ("k" if is_shared else "kv") for name in _scales(tensor, cache)]
    heads, pages = cache.head_size_multiple, cache.page_size_multiple
    return [
        *((name not in claims.features, f"it has no parameter named {name}") for name in needed),
        (any(size % heads for size in dims), f"{cache.name} needs head sizes that are multiples of {heads}"),
        (
            cache.mla_dims and (dims != cache.mla_dims or not is_shared),
            f"{cache.name} needs shared_kv, and head sizes of {cache.mla_dims}",
        ),
        (cache.is_paged and not is_paged(case, claims), f"{cache.name} needs a paged cache"),
        (
            cache.is_paged and is_shared,
            f"{cache.name} orders a page in its own way, so V can't be a part of K",
        ),
        (
            is_paged(case, claims) and page_size(case, claims) % pages,
            f"{cache.name} needs page sizes that are multiples of {pages}",
        ),
    ]


def _quantized_limits(case: Fields, claims: Claims) -> list[tuple[object, str]]:
    stored, kv, quantizer = input_format(case.precision), case.kv_precision, case.quantizer or "current"
    output = wide_format(case, claims).name
    layouts = {"paged"} if is_paged(case, claims) else set(claims.layouts) - {"paged"}
    cache = cache_limits(case, claims)
    taken = FORMATS[cache_name(case)].quantizers if cache_name(case) in FORMATS else {}
    return [
        (kv and kv not in claims.kv_precisions, f"it does not declare kv_precisions={kv!r}"),
        (kv and stored.bits != 16, "a quantized KV cache goes with a 16-bit Q"),
        *(_format_limits(case, claims, cache) if cache else ()),
        (quantizer not in claims.quantizers, f"it does not declare the quantizer {quantizer}"),
        (
            quantizer not in PER_TENSOR and quantizer not in taken,
            f"the quantizer {quantizer} needs inputs of type {_formats_for(quantizer)[0]}",
        ),
        (
            quantizer not in PER_TENSOR and layouts.difference(taken.get(quantizer, ())),
            f"{quantizer} has no scales for its layout",
        ),
        (
            quantizer not in PER_TENSOR and (claims.declares("shared_kv") or case.append),
            f"{quantizer} has no scales for an append, or for a V that is a part of K",
        ),
        (not kv and output != claims.output and "out" not in claims.features, f"it does not return {output}"),
        (case.probe in ("nan_query", "masked_nan"), "the NaN probes are for 16 and 32 bits"),
        (case.probe == "opposed" and stored.bits == 8, "8-bit weights would drown an output that cancels"),
        (
            case.precision == "int8" and not 0 < (case.scale_softmax or 1) <= 127,
            "int8 weights would saturate",
        ),
    ]
