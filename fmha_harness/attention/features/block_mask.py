"""Block-sparse attention."""

from __future__ import annotations

from collections.abc import Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    broadcast_mistakes,
    changed,
    each,
    size_of,
)
from fmha_harness.attention.spelling import (
    Integer,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import DrawView, ProblemView

_USUAL = 64


class BlockMask(Feature):
    name, stage, hides, on_if_required = "block mask", 37, True, True
    fields = (Field(83, "block_size", Integer("-x-block-size", "blocks")),)
    parameters = (
        Parameter(
            "block_mask",
            "Boolean `[batch, heads, ceil(s_q / size), ceil(s_kv / size)]`: the visible blocks",
            beside=("block_size",),
            axes="bh.k",
            key_unit="block_size",
            padding=True,
            neutral=True,
        ),
        Parameter("block_size", "That size", beside=("block_mask",)),
    )
    sizes = (size_of("block_size", aligned=True),)

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        return {"block_size": case.block_size or _USUAL}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each(
            "block_size", *dict.fromkeys((16, 32, 64, 128, *claims.tiles, *((48, 256) if wide else ())))
        )

    def counts(self, case: Fields) -> list[int]:
        return [case.block_size or _USUAL]

    def has_effect(self, case: Fields) -> bool:
        return self.is_on(case) and case.block_size < case.seq_len

    def draw(self, draw: DrawView) -> Arguments:
        size, (batch, queries, keys) = draw.arguments["block_size"], draw.group
        blocks = draw.coin((batch, draw.problem.heads, -(-queries // size), -(-keys // size)), 2)
        blocks[0, 0, :1, -1:] = True  # so that something is seen,
        blocks[0, 0, :1, : int(keys > size)] = False  # though not in the first tile
        return {"block_mask": blocks}

    def visible(self, tile: Tile) -> Tensor:
        return tile["block_mask"][:, :, :, tile.rows // tile["block_size"]][
            ..., tile.key // tile["block_size"]
        ]

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        yield Mistake(
            "block_mask_ignored", "the block mask is not applied", {"block_mask": None}, varied=("length",)
        )
        text = "`block_mask` is read the wrong way round: true means visible"
        yield Mistake(
            "block_mask_inverted", text, changed("block_mask", lambda mask: ~mask), varied=("length",)
        )

        def by_position(tile: Tile) -> Tensor:
            size, last = tile["block_size"], max(len(tile.key) - tile.offset - 1, 0)
            rows = (tile.rows + max(tile.offset, 0)).clamp(max=last)
            return tile["block_mask"][:, :, :, rows // size][..., tile.key // size]

        text = "`block_mask` is indexed by the position i + keys - queries, not by the row i"
        yield Mistake("block_mask_at_position", text, instead={"visible": by_position}, varied=("length",))

        def with_tail(tile: Tile) -> Tensor:
            return self.visible(tile) | (tile.key >= len(tile.key) // tile["block_size"] * tile["block_size"])

        text = "the last, partial block of keys is seen whatever `block_mask` says"
        yield Mistake("block_mask_last_block", text, instead={"visible": with_tail}, varied=("length",))
        yield from broadcast_mistakes(self.parameters[0])
