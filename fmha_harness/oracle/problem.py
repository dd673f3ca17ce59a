"""A case, spelt out for one kernel: actual lengths, the layout, and the precision of each step."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fmha_harness.attention.precision.formats import Format
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.cases.geometry import Group, Masking, masking, sequence_groups
from fmha_harness.contract.claims import Claims
from fmha_harness.contract.limits import is_paged, page_size, precision_run, wide_format
from fmha_harness.oracle.arithmetic import Arithmetic, arithmetic_of


@dataclass(frozen=True, kw_only=True)
class Problem:
    case: FmhaArgs
    claims: Claims
    groups: tuple[Group, ...]
    heads: int
    kv_heads: int
    d: int
    dv: int
    scale: float
    softcap: float | None
    masking: Masking
    layout: str
    page_size: int
    precision: str
    format: Format
    """In which the probes' values are drawn."""
    arithmetic: Arithmetic
    device: torch.device
    """The kernel's."""

    @property
    def oracle_device(self) -> torch.device:
        """The kernel's device, where that has float64."""
        return self.device if self.device.type == "cuda" else torch.device("cpu")

    @property
    def keep_rate(self) -> float:
        return 1 - (self.case.dropout_p or 0)

    @property
    def has_alibi(self) -> bool:
        return self.case.alibi or self.case.alibi_non_causal


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.storage)
    return dtype


def spell_out(case: FmhaArgs, claims: Claims, device: torch.device) -> Problem:
    groups, claims = sequence_groups(case), claims.on_device(device.type)
    return Problem(
        case=case,
        claims=claims,
        groups=groups,
        heads=case.num_head,
        kv_heads=case.num_kv_heads or case.num_head,
        d=case.head_dim,
        dv=case.head_dim_v or case.head_dim,
        scale=case.head_dim**-0.5 if case.scale_bmm1 is None else case.scale_bmm1,
        softcap=case.softcap or None,
        masking=masking(case),
        layout=_layout(case, claims, ragged=len(groups) > 1),
        page_size=page_size(case, claims),
        precision=precision_run(case, claims),
        format=wide_format(case, claims),
        arithmetic=arithmetic_of(case, claims),
        device=device,
    )


def _layout(case: FmhaArgs, claims: Claims, *, ragged: bool) -> str:
    if is_paged(case, claims):
        return "paged"
    unpaged = [layout for layout in claims.layouts if layout != "paged"]
    return "thd" if ragged and "thd" in unpaged else unpaged[0]
