"""The types of the inputs and the output, and how 8-bit inputs are scaled."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.features.paging import is_paged
from fmha_harness.attention.format import BLOCK_QUANTIZERS, Format
from fmha_harness.attention.formats import FORMATS, input_format, is_quantized, kv_format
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
_CACHE = Choice("kv_", **{name: format.cache_flag for name, format in FORMATS.items() if format.cache_flag})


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
        Parameter("k_scale", "Likewise for `k`", off=1.0),
        Parameter("v_scale", "Likewise for `v`", off=1.0),
        Parameter("scale_block", "How many elements share a scale, where the scales are tensors"),
    )

    def is_on(self, case: Fields) -> bool:
        return True

    def is_claimed(self, claims: Claims) -> bool:
        return True

    def needs(self, case: Fields) -> list[str]:
        if not is_quantized(case):
            return []
        by_blocks = case.quantizer in BLOCK_QUANTIZERS
        of_q = input_format(case.precision).bits == 8
        return (["q_scale"] if of_q else []) + ["k_scale", "v_scale"] + (["scale_block"] if by_blocks else [])

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        """Each precision, each format of the cache, and each quantizer once."""
        settings = each("precision", *claims.precisions)
        half = [precision for precision in claims.precisions if "16" in precision]
        if half:
            caches = enumerate(claims.kv_precisions)
            settings += [{"precision": half[i % len(half)], "kv_precision": cache} for i, cache in caches]
        for quantizer in claims.quantizers:
            precision = _formats_for(quantizer)[0]
            if quantizer != "current" and precision in claims.precisions:
                settings.append({"precision": precision, "quantizer": quantizer})
        return settings

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        if precision_run(case, claims) not in claims.precisions:
            return f"it does not declare {case.precision}"
        if is_quantized(case):
            return first_reason(*_quantized_limits(case, claims))
        return first_reason(
            (
                case.output_precision not in (None, wide_format(case, claims).name),
                "only 8-bit inputs have an output type of their own",
            ),
            (case.quantizer, "a quantizer needs an 8-bit precision or a kv_precision"),
        )


def _quantized_limits(case: Fields, claims: Claims) -> list[tuple[object, str]]:
    stored, kv, quantizer = input_format(case.precision), case.kv_precision, case.quantizer or "current"
    output = wide_format(case, claims).name
    layouts = {"paged"} if is_paged(case, claims) else set(claims.layouts) - {"paged"}
    cache = kv_format(case)
    is_unpackable = case.head_dim % cache.packing or (case.head_dim_v or 0) % cache.packing
    return [
        (kv and kv not in claims.kv_precisions, f"it does not declare kv_precisions={kv!r}"),
        (kv and stored.bits != 16, "a quantized KV cache goes with a 16-bit Q"),
        (
            is_unpackable,
            f"{kv} packs {cache.packing} values in a byte, so head sizes must be multiples of that",
        ),
        (quantizer not in claims.quantizers, f"it does not declare the quantizer {quantizer}"),
        (
            quantizer not in PER_TENSOR and quantizer not in cache.quantizers,
            f"the quantizer {quantizer} needs inputs of type {_formats_for(quantizer)[0]}",
        ),
        (
            quantizer not in PER_TENSOR and layouts.difference(cache.quantizers.get(quantizer, ())),
            f"{quantizer} has no scales for its layout",
        ),
        (not kv and output != claims.output and "out" not in claims.features, f"it does not return {output}"),
        (case.probe in ("nan_query", "masked_nan"), "the NaN probes are for 16 and 32 bits"),
        (case.probe == "opposed" and stored.bits == 8, "8-bit weights would drown an output that cancels"),
        (
            case.precision == "int8" and not 0 < (case.scale_softmax or 1) <= 127,
            "int8 weights would saturate",
        ),
    ]
