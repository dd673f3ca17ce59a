"""A case that nearly every kernel takes, and those that differ from it in one kind of input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from fmha_harness.attention.parts import Setting, shape
from fmha_harness.cases.args import FmhaArgs
from fmha_harness.errors import CaseError
from fmha_harness.findings import traits
from fmha_harness.findings.traits import Trait

_TILE = 128
_KEPT = ("precision", "tokens_per_block", "force_cpu", "torch_device", "backward")


def plain_cases(like: FmhaArgs) -> Iterator[FmhaArgs]:
    """The plainest first."""
    kept = {name: getattr(like, name) for name in _KEPT} | {"num_head": 2, "probe": "noise"}
    layouts: list[Setting] = [{}, {"layout": like.layout}]
    for layout, causal, size, length in product(layouts, (False, True), (64, 128), (2 * _TILE, 4 * _TILE)):
        with suppress(CaseError):
            yield FmhaArgs(**kept | shape(length, length, 2, head_dim=size, causal=causal) | layout)


def input_variants(plain: FmhaArgs) -> Iterator[tuple[FmhaArgs, Trait]]:
    """Each with the trait that it adds."""
    length, size = plain.seq_len, plain.head_dim
    variants: list[tuple[Setting, Trait]] = [
        ({"probe": "strided"}, traits.undeclared(["contiguous"])),
        ({"num_head": 4, "num_kv_heads": 2}, traits.GROUPED),
        (shape(length // 2, length, 2), traits.unequal_lengths(fewer=True, more=True)),
        (shape(length - 19, length - 19, 2), traits.partial_tile(_TILE, of_queries=True, of_keys=True)),
        ({"head_dim_v": size // 2}, traits.UNEQUAL_DIMS),
        ({"head_dim": size * 3 // 4}, traits.ODD_HEAD_SIZE),
    ]
    for setting, trait in variants:
        with suppress(CaseError):
            yield plain._replace(**setting), trait
