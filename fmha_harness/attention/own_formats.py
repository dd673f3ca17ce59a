"""Tries a user's cache format on a sample, so that a mistake in it is not taken for one in the kernel."""

from __future__ import annotations

import math

from fmha_harness.attention.cache_format import CacheFormat
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.format import torch
from fmha_harness.errors import HarnessError

_ROWS, _HEADS = 6, 2
_MOST_ERROR = 0.6
"""Relative, of normal noise. Two bits lose about 0.4, and a wrong order of the codes 1.4."""


def require_well_formed(claims: Claims) -> None:
    for format in claims.objects.get("kv_precisions", ()):
        sizes = (*(format.mla_dims or ())[:1], *(d for d, _ in claims.head_dims))
        usual = math.lcm(64, format.head_size_multiple)
        dim = next((size for size in sizes if size % format.head_size_multiple == 0), usual)
        try:
            _try(format, dim, next(iter(claims.page_sizes), 16))
        except HarnessError:
            raise
        except Exception as error:
            raised = f"code raised {type(error).__name__} on a head size of {dim}: {error}"
            raise format.malformed(raised) from None


def _try(format: CacheFormat, dim: int, page_size: int) -> None:
    values = torch().randn(_ROWS, dim, generator=torch().Generator().manual_seed(0), device="cpu")
    values *= format.largest / values.abs().max() if format.largest else 1
    encoded = format.encode(values.clone())
    parts = encoded if isinstance(encoded, tuple) else (encoded,)
    are_rows = all(torch().is_tensor(part) and part.dim() == 2 and len(part) == _ROWS for part in parts)
    if len(parts) != 1 + format.block_scales or not are_rows:
        wanted = "a pair of tensors, since block_scales is true" if format.block_scales else "one tensor"
        raise format.malformed(f"encode must return {wanted}, with a row for each row of its input")
    decoded = format.decode(*parts)
    if not torch().is_tensor(decoded) or decoded.shape != values.shape:
        raise format.malformed(
            f"decode must return a tensor of the shape that encode got, {list(values.shape)}"
        )
    if not (error := float((decoded.float() - values).norm() / values.norm())) < _MOST_ERROR:
        raise format.malformed(f"decode does not undo its encode: normal noise comes back {error:.0%} off")
    for name in "kv":
        for suffix, part in zip(("", "_block_scales"), parts, strict=False):
            size = math.lcm(page_size, format.page_size_multiple)
            format.places(name + suffix, (size, _HEADS, part.shape[1]))
