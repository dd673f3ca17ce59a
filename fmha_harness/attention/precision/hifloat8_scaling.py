"""HiFloat8 current scaling: for a matrix, for each matrix of a stack, or for each group of rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fmha_harness.attention.precision import casts
from fmha_harness.attention.precision.formats import HIF8
from fmha_harness.errors import HarnessError

TARGETS = (15.0, 224.0)
"""The largest values with three and with two mantissa bits: for inputs and weights, and for gradients."""


@dataclass(frozen=True)
class HiFloat8Tensor:
    rowwise: Tensor | None
    colwise: Tensor | None
    """The same data as `rowwise`: with one scale for a whole matrix, transposing changes no code."""
    scale: Tensor
    """One for each matrix, or for each group."""
    decoded: Tensor


def quantize(
    values: Tensor,
    *,
    target: float = 15.0,
    rowwise: bool = True,
    colwise: bool = False,
    group_list: Tensor | None = None,
    group_list_type: int = 0,
) -> HiFloat8Tensor:
    """`group_list` holds each group's last row plus one (type 0), or its number of rows (type 1)."""
    _require(
        (values.dtype in (torch.float16, torch.bfloat16), f"takes fp16 or bf16, not {values.dtype}"),
        (values.dim() in (2, 3), f"takes a tensor of rank 2 or 3, not {values.dim()}"),
        (target in TARGETS, f"scales to 15 or 224, not {target}"),
        (rowwise or colwise, "needs rowwise or colwise"),
        (group_list_type in (0, 1), f"knows group list types 0 and 1, not {group_list_type}"),
    )
    rows = values.float().flatten(0, -2)
    if group_list is None:
        counts = torch.full((len(values) if values.dim() == 3 else 1,), values.shape[-2])
    else:
        counts = _group_sizes(values, group_list, group_list_type)
    owner = torch.arange(len(counts)).repeat_interleave(counts.cpu()).to(rows.device)
    row_amax = rows.abs().amax(1) if rows.shape[1] else rows.sum(1)
    scale = rows.new_zeros(len(counts)).scatter_reduce(0, owner, row_amax, "amax") / target
    scale = scale.where(scale.isfinite() & (scale > 0), 1)
    codes = casts.encode(rows / scale[owner, None], HIF8)
    decoded = (casts.decode(codes, HIF8) * scale[owner, None]).view(values.shape)
    data = codes.view(values.shape)
    return HiFloat8Tensor(data if rowwise else None, data if colwise else None, scale, decoded)


def _group_sizes(values: Tensor, group_list: Tensor, group_list_type: int) -> Tensor:
    _require(
        (group_list.dim() == 1 and group_list.dtype == torch.int64, "needs a 1-D int64 group list"),
        (values.dim() == 2, "takes a group list only with a tensor of rank 2"),
    )
    counts = group_list if group_list_type else group_list.diff(prepend=group_list.new_zeros(1))
    covers = bool((counts >= 0).all()) and int(counts.sum()) == len(values)
    _require((covers, f"needs groups that cover the {len(values)} rows in order"))
    return counts


def _require(*conditions: tuple[bool, str]) -> None:
    for holds, demand in conditions:
        if not holds:
            raise HarnessError(f"the HiFloat8 quantizer {demand}")
