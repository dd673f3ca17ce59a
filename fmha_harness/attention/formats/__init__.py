"""One file for each number format. A file's `FORMAT` is found by itself; there is nothing to register."""

import importlib
import pkgutil

from fmha_harness.attention.format import Format
from fmha_harness.attention.parts import Fields

_FOUND = [
    importlib.import_module(f"{__name__}.{info.name}").FORMAT for info in pkgutil.iter_modules(__path__)
]
FORMATS: dict[str, Format] = {
    format.name: format for format in sorted(_FOUND, key=lambda format: (-format.bits, format.name))
}
FP32, FP16 = FORMATS["fp32"], FORMATS["fp16"]
PRECISIONS = tuple(name for format in FORMATS.values() for name in format.declared_as)
KV_PRECISIONS = tuple(format.name for format in FORMATS.values() if format.cache_flag)


def input_format(precision: str) -> Format:
    """The format of Q, K and V. A precision's second part, as in `fp16_fp32`, is its accumulator."""
    return FORMATS[precision.partition("_")[0]]


def kv_format(case: Fields) -> Format:
    return FORMATS[case.kv_precision] if case.kv_precision else input_format(case.precision)


def is_quantized(case: Fields) -> bool:
    return kv_format(case).bits <= 8


def format_stored_as(dtype: object, *, is_cache: bool = False) -> Format | None:
    """That of a tensor of this torch type. A cache beside a 16-bit Q has formats of its own."""
    alike = [format for format in FORMATS.values() if format.dtype == dtype]
    return max(
        alike, key=lambda format: bool(format.cache_flag if is_cache else format.precisions), default=None
    )
