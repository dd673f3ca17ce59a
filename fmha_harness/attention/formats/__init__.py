"""One file for each number format. Its `Format` or `CacheFormat` is found; there is nothing to register."""

from __future__ import annotations

import importlib
import pkgutil

from fmha_harness.attention.cache_format import CacheFormat, of_elements
from fmha_harness.attention.format import Format
from fmha_harness.attention.parts import Fields

_FOUND = [
    value
    for info in pkgutil.iter_modules(__path__)
    for value in vars(importlib.import_module(f"{__name__}.{info.name}")).values()
]
FORMATS: dict[str, Format] = {
    format.name: format
    for format in sorted((f for f in _FOUND if isinstance(f, Format)), key=lambda f: (-f.bits, f.name))
}
FP32, FP16 = FORMATS["fp32"], FORMATS["fp16"]
PRECISIONS = tuple(name for format in FORMATS.values() for name in format.declared_as)
PLAIN_CACHES = tuple(format.name for format in FORMATS.values() if format.is_for_caches)
"""Those with one code for each value, and no other scale than `k_scale` and `v_scale`."""
_PACKED = {format.name: format for format in _FOUND if isinstance(format, CacheFormat)}
KV_PRECISIONS = (*PLAIN_CACHES, *_PACKED)
CACHE_FORMATS = {name: of_elements(format) for name, format in FORMATS.items() if format.bits <= 8} | _PACKED


def input_format(precision: str) -> Format:
    """The format of Q, K and V. A precision's second part, as in `fp16_fp32`, is its accumulator."""
    return FORMATS[precision.partition("_")[0]]


def is_quantized(case: Fields) -> bool:
    return bool(case.kv_precision) or input_format(case.precision).bits <= 8


def cache_name(case: Fields) -> str:
    """Of the format of K and V."""
    return case.kv_precision or input_format(case.precision).name
