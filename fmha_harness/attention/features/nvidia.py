"""The flags of NVIDIA's binary that the contract has no parameter for."""

from __future__ import annotations

from fmha_harness.attention.claims import Claims
from fmha_harness.attention.feature import Feature, Role
from fmha_harness.attention.parts import (
    Field,
    Fields,
    first_reason,
)
from fmha_harness.attention.spelling import (
    Integer,
    Real,
    Switch,
)


class KernelChoice(Feature):
    """`-use-tma` has its place before the `-force-*` flags, since the binary needs that order."""

    name, stage, role = "kernel choice", 90, Role.BINARY
    fields = (
        Field(6, "use_interleaved", Switch("-il", "il"), False),
        Field(7, "use_tma", Switch("-use-tma", "tma"), False),
        Field(
            8,
            "force_non_warp_specialization",
            Switch("-force-non-warp-specialization", "ws", token_means=False),
            True,
        ),
        Field(9, "force_non_flash_attention", Switch("-force-non-flash-attention", "nonflash"), False),
        Field(23, "pad_s", Switch("-pad-s", "pad"), False),
        Field(33, "v1", Switch("-v1", "v1"), False),
        Field(
            34,
            "force_non_granular_tiling",
            Switch("-force-non-granular-tiling -force-non-tiled", "nontiled"),
            False,
        ),
        Field(35, "force_unroll", Switch("-force-unroll", "unroll"), False),
        Field(36, "ignore_b1opt", Switch("-ignore-b1opt", "no_b1opt"), False),
        Field(37, "force_flash_attention", Switch("-force-flash-attention", "flash"), False),
    )


class BinaryArithmetic(Feature):
    name, stage, role = "a binary's scales", 91, Role.BINARY
    fields = (
        Field(31, "scale_bmm2", Real("-scale-bmm2", "scale_out")),
        Field(32, "scale_max", Switch("-scale-max", "scale_max"), False),
        Field(42, "skip_softmax_stat", Switch("-skip-softmax-stat", "skip_softmax_stat"), False),
        Field(53, "dropout", Real("-dropout", "dropout", least=0)),  # the binary reads it, and ignores it
    )


class BinaryData(Feature):
    name, stage, role = "a binary's data", 92, Role.RUN
    fields = (
        Field(43, "ones", Switch("-1s", "ones"), False),
        *(Field(44 + at, f"ones_{x}", Switch(f"-1s-{x}", f"ones_{x}"), False) for at, x in enumerate("qkv")),
        *(Field(47 + at, f"range_{x}", Integer(f"-range-{x}", f"range_{x}")) for at, x in enumerate("qkv")),
        *(Field(50 + at, f"scale_{x}", Real(f"-scale-{x}", f"scale_{x}")) for at, x in enumerate("qkv")),
    )


class BeyondTheOracle(Feature):
    name, stage = "approximate attention", 93
    fields = (
        Field(17, "num_grouped_heads", Integer("-num-grouped-heads", "grouped")),
        *(
            Field(38 + at, f"sage_block_{x}", Integer(f"-sage-block-{x}", f"sage_{x}", least=0))
            for at, x in enumerate("qkv")
        ),
        Field(
            41,
            "skip_softmax_threshold",
            Real("-skip-softmax-threshold-scale-factor", "skip_softmax", least=0),
        ),
    )

    def refusal(self, case: Fields, claims: Claims) -> str | None:
        approximate = (
            case.sage_block_q or case.sage_block_k or case.sage_block_v or case.skip_softmax_threshold
        )
        return first_reason(
            (approximate, "the oracle has no approximate attention"),
            ((case.num_grouped_heads or 1) > 1, "the oracle has no -num-grouped-heads"),
        )
