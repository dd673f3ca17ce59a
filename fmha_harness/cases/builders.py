"""The case lists of NVIDIA's fmha_v2 sweeps. Each case appears once."""

from collections.abc import Iterable
from itertools import product
from typing import Any

from fmha_harness.cases.args import FmhaArgs, FmhcaArgs

BASE_SEQ_LENS = (32, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192, 16384, 32768)
BASE_HEAD_DIMS = (16, 32, 40, 64, 80, 128, 160, 256, 512)
_REDUCED_SEQ_LENS = (128, 256, 512)
_REDUCED_HEAD_DIMS = (32, 64)


def grid(**axes: Any) -> list[FmhaArgs]:
    """Every combination of the fields' values. A list is an axis; any other value is fixed."""
    values = [axis if isinstance(axis, list) else [axis] for axis in axes.values()]
    return [FmhaArgs(**dict(zip(axes, row, strict=True))) for row in product(*values)]


def _full_length(cases: Iterable[FmhaArgs]) -> list[FmhaArgs]:
    return [case._replace(min_seq_len=case.seq_len) for case in cases]


def _ragged_and_full(**axes: Any) -> list[FmhaArgs]:
    ragged = grid(**axes)
    return ragged + _full_length(ragged)


def _base(
    precision: str | list[str], seq_lens: Iterable[int] = BASE_SEQ_LENS, dims: Iterable[int] = BASE_HEAD_DIMS
) -> list[FmhaArgs]:
    return _ragged_and_full(
        seq_len=list(seq_lens),
        head_dim=list(dims),
        batch=3,
        num_head=4,
        precision=precision,
        use_tma=[False, True],
        force_non_warp_specialization=[True, False],
        force_non_flash_attention=[False, True],
    )


def combinations_base() -> list[FmhaArgs]:
    return _base(["fp16", "bf16", "fp16_fp32"])


def combinations_fp16() -> list[FmhaArgs]:
    return _base("fp16")


def combinations_bf16() -> list[FmhaArgs]:
    return _base("bf16")


def combinations_fp16_fp32() -> list[FmhaArgs]:
    return _base("fp16_fp32")


def reduced_combinations_fp16() -> list[FmhaArgs]:
    return _base("fp16", _REDUCED_SEQ_LENS)


def reduced_combinations_bf16() -> list[FmhaArgs]:
    return _base("bf16", _REDUCED_SEQ_LENS)


def reduced2x_combinations_fp16() -> list[FmhaArgs]:
    return _base("fp16", _REDUCED_SEQ_LENS, _REDUCED_HEAD_DIMS)


def reduced2x_combinations_bf16() -> list[FmhaArgs]:
    return _base("bf16", _REDUCED_SEQ_LENS, _REDUCED_HEAD_DIMS)


def combinations_int8() -> list[FmhaArgs]:
    seq_lens = [s for s in BASE_SEQ_LENS if s <= 512]
    return _ragged_and_full(seq_len=seq_lens, head_dim=[16, 32, 64], batch=3, num_head=2, precision="int8")


def combinations_int8_interleaved() -> list[FmhaArgs]:
    return _ragged_and_full(
        seq_len=[128, 192, 256, 384], batch=[1, 128], num_head=[1, 16], precision="int8", use_interleaved=True
    )


def combinations_e4m3() -> list[FmhaArgs]:
    return _ragged_and_full(seq_len=[128, 256, 384, 512], batch=3, num_head=2, precision="e4m3")


def combinations_small() -> list[FmhaArgs]:
    return grid(seq_len=4096, batch=[1, 512])


def combinations_fmhca() -> list[FmhcaArgs]:
    return [
        FmhcaArgs(seq_len_q=s, seq_len_kv=77, min_seq_len=s, head_dim=d, batch=b, num_head=16)
        for s, d, b in product((1024, 2304, 4096), (40, 80, 160), (1, 4))
    ]


def combinations_fp16_bench() -> list[FmhaArgs]:
    shapes = ((512, 16), (1024, 8), (2048, 4), (4096, 2), (32768, 1))
    return _full_length(
        FmhaArgs(seq_len=s, batch=b, head_dim=d, num_head=16)
        for (s, b), d in product(shapes, (64, 128, 256, 512))
    )


def combinations_fp16_sd_bench() -> list[FmhaArgs]:
    shapes = ((4096, 40), (1024, 80), (256, 160), (64, 160))
    return _full_length(
        FmhaArgs(seq_len=s, head_dim=d, batch=b, num_head=8)
        for (s, d), b in product(shapes, (2, 4, 8, 16, 32))
    )
