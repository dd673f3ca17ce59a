"""A flash-attention kernel in Triton: the worked example. Copy it, or only `attention` and its declaration.

Without a GPU it runs in Triton's interpreter, which is slow but needs nothing else.
"""

import os

import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel

# Triton reads this as it defines its own functions, so it has to be set before the import.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

# The interpreter pays for each operation, whatever its size. A GPU pays for shared memory.
HEADS, ROWS, KEYS = (8, 128, 256) if INTERPRETED else (1, 32, 32)


@triton.jit
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    all_heads: int,
    heads: int,
    group: int,
    tiles: int,
    queries: int,
    keys: int,
    scale: float,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    D_TILE: tl.constexpr,
    DV_TILE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program takes ROWS queries of HEADS heads past their keys. Tiles are [head, row, channel]."""
    program = tl.program_id(0).to(tl.int64)  # offsets outgrow 32 bits long before memory runs out
    first_row = program % tiles * ROWS
    rows = first_row + tl.arange(0, ROWS)[None, :, None]
    slot = program // tiles * HEADS + tl.arange(0, HEADS)[:, None, None]
    batch, head = slot // heads, slot % heads
    d, dv = tl.arange(0, D_TILE)[None, None, :], tl.arange(0, DV_TILE)[None, None, :]
    in_heads, in_d, in_dv = slot < all_heads, d < D, dv < DV
    in_rows = in_heads & (rows < queries)
    q += batch * q_strides[0] + head * q_strides[1] + d
    k += batch * k_strides[0] + head // group * k_strides[1] + d
    v += batch * v_strides[0] + head // group * v_strides[1] + dv
    q_tile = tl.load(q + rows * q_strides[2], in_rows & in_d, 0.0)

    stop, last_keys = keys, keys - 1
    if CAUSAL:  # the last query lines up with the last key
        stop, last_keys = tl.minimum(first_row + ROWS + keys - queries, keys), rows + keys - queries
    peak = tl.full([HEADS, ROWS, 1], float("-inf"), tl.float32)
    total = tl.full([HEADS, ROWS, 1], 0.0, tl.float32)
    result = tl.full([HEADS, ROWS, DV_TILE], 0.0, tl.float32)
    in_tile = tl.arange(0, KEYS).to(tl.int64)
    for first_key in range(0, stop, KEYS):
        columns = first_key + in_tile
        key = columns[None, :, None]
        live = in_heads & (key < keys)  # masking the scores is not enough: a weight of 0 times NaN is NaN
        k_tile = tl.load(k + key * k_strides[2], live & in_d, 0.0)
        v_tile = tl.load(v + key * v_strides[2], live & in_dv, 0.0)
        scores = tl.dot(q_tile, tl.trans(k_tile, 0, 2, 1), input_precision="ieee")  # the default is TF32
        scores = tl.where(columns[None, None, :] <= last_keys, scores * scale, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 2, keep_dims=True))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # -inf - -inf would be NaN
        weights, decay = tl.exp(scores - shift), tl.exp(peak - shift)
        total = total * decay + tl.sum(weights, 2, keep_dims=True)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * decay, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a row with no visible key gives zeros, and an LSE of -inf
    places = slot * queries + rows
    tl.store(out + places * DV + dv, result / total, in_rows & in_dv)
    tl.store(lse + places, peak + tl.log(total), in_rows)


def _refusal(case: FmhaArgs) -> str | None:
    return "its tiles stop at d = 256" if max(case.head_dim, case.head_dim_v or 0) > 256 else None


@kernel(
    # The interpreter gets bf16 wrong.
    precisions=("fp16_fp32", "fp32") if INTERPRETED else ("fp16_fp32", "bf16", "fp32"),
    devices="cpu" if INTERPRETED else "cuda",
    tiles=(ROWS, KEYS),
    differentiable=False,
    refuses=_refusal,
)
def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = q.shape, v.shape
    out, lse = q.new_empty(batch, heads, queries, dv), q.new_empty(batch, heads, queries, dtype=torch.float32)
    sizes = (d, dv, min(queries, ROWS), min(keys, KEYS))
    d_tile, dv_tile, rows, columns = (max(triton.next_power_of_2(size), 16) for size in sizes)
    tiles, together = triton.cdiv(queries, rows), min(triton.next_power_of_2(batch * heads), HEADS)
    # One axis, since a grid's second and third stop at 65,535.
    _forward[(triton.cdiv(batch * heads, together) * tiles,)](
        *(q, k, v, out, lse, q.stride(), k.stride(), v.stride()),
        *(batch * heads, heads, heads // kv_heads, tiles, queries, keys, scale),
        *(causal, d, dv, d_tile, dv_tile, together, rows, columns),
        num_stages=1,
    )
    return (out, lse) if return_lse else out
