"""A case, spelt out for one kernel: actual lengths, the layout, and the precision of each step."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby

import torch

from fmha_harness.attention import views
from fmha_harness.attention.caches import cache_format
from fmha_harness.attention.claims import Claims
from fmha_harness.attention.features import FEATURES, in_force, plain_arguments
from fmha_harness.attention.features.cache_scales import kv_scales
from fmha_harness.attention.features.paging import is_paged, page_size
from fmha_harness.attention.features.precision import precision_run, wide_format
from fmha_harness.attention.lengths import Group, sequence_groups
from fmha_harness.attention.parts import Arguments
from fmha_harness.attention.tile import Tile
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.oracle.arithmetic import Arithmetic, arithmetic_of


@dataclass(frozen=True, kw_only=True)
class Problem(views.ProblemView):
    case: FmhaArgs
    precision: str
    arithmetic: Arithmetic
    device: torch.device
    """The kernel's."""

    @property
    def oracle_device(self) -> torch.device:
        """The kernel's device, where that has float64."""
        return self.device if self.device.type == "cuda" else torch.device("cpu")

    @property
    def rows(self) -> int:
        """Of all heads and sequences."""
        return self.heads * sum(group.sequences * group.queries for group in self.groups)

    def first_sequence(self, group: int) -> int:
        return sum(earlier.sequences for earlier in self.groups[:group])

    @property
    def keep_rate(self) -> float:
        return 1 - (self.case.dropout_p or 0)

    @property
    def kv_scales(self) -> str | None:
        return kv_scales(self.case, self.claims)

    @property
    def q_layout(self) -> str:
        if self.layout != "paged":
            return self.layout
        return "thd" if "cu_seqlens_q" in self.claims.features else "bshd"

    @property
    def is_one_call(self) -> bool:
        """Where the arguments can't say the lengths, each group of sequences has a call of its own."""
        has_lengths = any(feature.overrides("cache") for feature in self.features)
        return self.q_layout == "thd" or (has_lengths and len({group.queries for group in self.groups}) == 1)

    def tile(self, arguments: Arguments, group: Group, rows: torch.Tensor, first: int = 0) -> Tile:
        """These rows of all of a group's sequences and heads."""
        return Tile(
            features=[feature for feature in self.features if feature.key in arguments],
            arguments=arguments,
            rows=rows,
            key=torch.arange(group.keys, device=rows.device),
            offset=0 if self.claims.declares("alignment") else group.keys - group.queries,
            sequences=slice(0, group.sequences),
            kv_heads=slice(0, self.kv_heads),
            group=self.heads // self.kv_heads,
            first=first,
        )


def resolve_case(case: FmhaArgs, claims: Claims, device: torch.device) -> Problem:
    groups, claims = _runs(sequence_groups(case)), claims.on_device(device.type).assuming(case.assume)
    arguments, applying = (
        {"scale": case.head_dim**-0.5, **plain_arguments(case, claims)},
        in_force(case, claims),
    )
    return Problem(
        case=case,
        claims=claims,
        features=tuple(feature for feature in FEATURES if feature in applying or feature.key in arguments),
        arguments=arguments,
        groups=groups,
        heads=case.num_head,
        kv_heads=case.num_kv_heads or case.num_head,
        d=case.head_dim,
        dv=case.head_dim_v or case.head_dim,
        scale=arguments["scale"],
        layout=_layout(case, claims, len(groups) > 1, any(f.overrides("cache") for f in applying)),
        page_size=page_size(case, claims),
        precision=precision_run(case, claims),
        format=wide_format(case, claims),
        cache_format=cache_format(case, claims),
        arithmetic=arithmetic_of(case, claims, arguments["scale"]),
        device=device,
    )


def _runs(groups: tuple[Group, ...]) -> tuple[Group, ...]:
    """Neighbours of equal lengths are worked out together."""
    runs = groupby(groups, lambda group: (group.queries, group.keys))
    return tuple(Group(sum(group.sequences for group in run), *lengths) for lengths, run in runs)


def _layout(case: FmhaArgs, claims: Claims, ragged: bool, cached: bool) -> str:
    if is_paged(case, claims):
        return "paged"
    unpaged = [layout for layout in claims.layouts if layout != "paged" and not (cached and layout == "thd")]
    return "thd" if ragged and "thd" in unpaged else unpaged[0]
