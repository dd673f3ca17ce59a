"""A query sees only the keys of its own chunk."""

from __future__ import annotations

from collections.abc import Iterator

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature
from fmha_harness.attention.parts import (
    TOP_LEFT,
    Arguments,
    Field,
    Fields,
    Mistake,
    Parameter,
    Setting,
    Tensor,
    each,
    size_of,
)
from fmha_harness.attention.spelling import (
    Integer,
)
from fmha_harness.attention.tile import Tile
from fmha_harness.attention.views import ProblemView


def _power_of_two(case: Fields) -> str | None:
    if case.chunked_attention_size.bit_count() == 1:
        return None
    return (
        f"chunked_attention_size={case.chunked_attention_size} must be "
        "a power of two; chunk_size takes any size"
    )


class Chunks(Feature):
    name, stage, hides = "chunks", 32, True
    fields = (
        Field(
            15,
            "chunked_attention_size",
            Integer("-chunked-attention-size", "chunk"),
            one_of=("reach", "direction"),
            check=_power_of_two,
        ),
        Field(61, "chunk_size", Integer("-x-chunk-size", "xchunk"), one_of=("reach",)),
    )
    parameters = (
        Parameter(
            "chunk_size", "Visible: `j // chunk_size == p // chunk_size`", spellings=("attention_chunk",)
        ),
    )
    sizes = (size_of("chunk_size", counts_keys=True), size_of("chunked_attention_size", aligned=True))

    def arguments(self, case: Fields, claims: Claims) -> Arguments:
        if case.chunk_size:
            return {"chunk_size": case.chunk_size}
        return {"chunk_size": case.chunked_attention_size, "causal": True}

    def values(self, claims: Claims, wide: bool) -> list[Setting]:
        return each("chunk_size", 16, 48, *(1, 100, 128, 192, 1000) if wide else ())

    def has_effect(self, case: Fields) -> bool:
        return self.is_on(case) and (case.chunk_size or case.chunked_attention_size) < case.seq_len

    def span(self, tile: Tile) -> tuple[Tensor, Tensor]:
        start = tile.position.div(tile["chunk_size"], rounding_mode="floor") * tile["chunk_size"]
        return start, start + tile["chunk_size"] - 1

    def mistakes(self, problem: ProblemView) -> Iterator[Mistake]:
        moved = {"span": lambda tile: self.span(tile.top_left())}
        yield Mistake("top_left", f"the chunk mask {TOP_LEFT}", instead=moved, varied=("length",))
        yield Mistake(
            "chunks_ignored", "the chunks are not applied", {"chunk_size": None}, varied=("length",)
        )
        sliding = {"span": lambda tile: (tile.position - tile["chunk_size"] + 1, self.span(tile)[1])}
        yield Mistake("chunks_slide", "a chunk starts at a fixed distance, as a window does", instead=sliding)
        for by in (1, -1):
            start = {"span": lambda tile, by=by: (self.span(tile)[0] + by, self.span(tile)[1])}
            yield Mistake("chunks_off_by_one", "a chunk's first key is one off", instead=start)
            end = {"span": lambda tile, by=by: (self.span(tile)[0], self.span(tile)[1] + by)}
            yield Mistake("chunks_off_by_one", "a chunk's last key is one off", instead=end)
