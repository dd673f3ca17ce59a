"""A flash-attention kernel in Triton: the worked example. Copy it, or only `attention` and its declaration.

It is ordinary GPU code. On a machine without a GPU, the harness runs it on a simulated one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fmha_harness import FmhaArgs, kernel

ROWS, KEYS = 32, 64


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
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program takes ROWS queries of one head past their keys."""
    program = tl.program_id(0).to(tl.int64)  # offsets outgrow 32 bits long before memory runs out
    first_row, slot = program % tiles * ROWS, program // tiles
    rows, batch, head = first_row + tl.arange(0, ROWS)[:, None], slot // heads, slot % heads
    d, dv = tl.arange(0, D_TILE)[None, :], tl.arange(0, DV_TILE)[None, :]
    q += batch * q_strides[0] + head * q_strides[1] + d
    k += batch * k_strides[0] + head // group * k_strides[1] + d
    v += batch * v_strides[0] + head // group * v_strides[1] + dv
    q_tile = tl.load(q + rows * q_strides[2], (rows < queries) & (d < D), 0.0)

    stop, last_keys = keys, keys - 1
    if CAUSAL:  # the last query lines up with the last key
        stop, last_keys = tl.minimum(first_row + ROWS + keys - queries, keys), rows + keys - queries
    peak = tl.full([ROWS, 1], float("-inf"), tl.float32)
    total = tl.full([ROWS, 1], 0.0, tl.float32)
    result = tl.full([ROWS, DV_TILE], 0.0, tl.float32)
    for first_key in range(0, stop, KEYS):
        columns = first_key + tl.arange(0, KEYS).to(tl.int64)
        live = columns[:, None] < keys  # masking the scores is not enough: a weight of 0 times NaN is NaN
        k_tile = tl.load(k + columns[:, None] * k_strides[2], live & (d < D), 0.0)
        v_tile = tl.load(v + columns[:, None] * v_strides[2], live & (dv < DV), 0.0)
        scores = tl.dot(q_tile, tl.trans(k_tile), input_precision="ieee")  # the default is TF32
        scores = tl.where(columns[None, :] <= last_keys, scores * scale, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # -inf - -inf would be NaN
        weights, decay = tl.exp(scores - shift), tl.exp(peak - shift)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(v_tile.dtype), v_tile, result * decay, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a row with no visible key gives zeros, and an LSE of -inf
    places = slot * queries + rows
    tl.store(out + places * DV + dv, result / total, (rows < queries) & (dv < DV))
    tl.store(lse + places, peak + tl.log(total), rows < queries)


def _refusal(case: FmhaArgs) -> str | None:
    return "its tiles stop at d = 256" if max(case.head_dim, case.head_dim_v or 0) > 256 else None


@kernel(
    precisions=("fp16_fp32", "bf16", "fp32"),
    devices="cuda",
    tiles=(ROWS, KEYS),
    differentiable=False,
    refuses=_refusal,
)
def attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    (batch, heads, queries, d), (_, kv_heads, keys, dv) = q.shape, v.shape
    out, lse = q.new_empty(batch, heads, queries, dv), q.new_empty(batch, heads, queries, dtype=torch.float32)
    d_tile, dv_tile = (max(triton.next_power_of_2(size), 16) for size in (d, dv))
    is_wide = max(d_tile, dv_tile) * q.element_size() > 256  # so that K and V fit any GPU's shared memory
    tiles = triton.cdiv(queries, ROWS)
    # One axis, since a grid's second and third stop at 65,535.
    _forward[(batch * heads * tiles,)](
        *(q, k, v, out, lse, q.stride(), k.stride(), v.stride()),
        *(heads, heads // kv_heads, tiles, queries, keys, scale),
        *(causal, d, dv, d_tile, dv_tile, ROWS, KEYS // 4 if is_wide else KEYS),
        num_stages=1,
    )
    return (out, lse) if return_lse else out
