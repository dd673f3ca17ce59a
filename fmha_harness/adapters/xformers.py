"""xformers' `memory_efficient_attention`, on the back end that it chooses: dense, packed and paged.

The LSE is left out, since its shape and padding depend on that back end.
"""

from typing import Any

import torch
from torch import Tensor
from xformers.ops.fmha import attn_bias as masks
from xformers.ops.fmha import memory_efficient_attention

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band
from fmha_harness.cases.geometry import masking, sequence_groups

_ALIGNMENT = 8


def _band(case: FmhaArgs) -> Window:
    return band(masking(case).causal, masking(case).window)


def _fits_flash(case: FmhaArgs) -> bool:
    return case.head_dim <= 256 and case.head_dim_v in (None, case.head_dim)


def _refusal(case: FmhaArgs) -> str | None:
    left, right = _band(case)
    if case.head_dim % _ALIGNMENT or (case.head_dim_v or 0) % _ALIGNMENT:
        return "xformers needs a d and a dv that are multiples of 8"
    if not all(group.queries and group.keys for group in sequence_groups(case)):
        return "this adapter gives xformers no empty sequence"
    if case.backward and case.num_kv_heads not in (None, case.num_head):
        return "xformers has no backward pass for grouped heads"
    if case.bias and (left, right) != (None, None):
        return "xformers takes a bias or a mask, as its one attn_bias"
    needs_flash = right or (left is not None and (right is None or case.backward))
    if needs_flash and not _fits_flash(case):
        return "only xformers' flash back end has this window, and it needs dv = d, up to 256"
    return None


def _packed_refusal(case: FmhaArgs) -> str | None:
    left, right = _band(case)
    if right != 0 and (left, right) != (None, None):
        return "xformers' masks for packed sequences have only causal windows"
    if right == 0 and any(group.queries > group.keys for group in sequence_groups(case)):
        return "xformers' causal masks for packed sequences need no fewer keys than queries"
    return _refusal(case)


def _paged_refusal(case: FmhaArgs) -> str | None:
    if not _fits_flash(case):
        return "xformers' paged attention needs dv = d, up to 256"
    return _packed_refusal(case)


# Its back ends differ in what an empty row holds, and add dQ up with atomics.
@kernel(devices="cuda", empty_rows="undefined", deterministic_backward=False, layout="bshd", refuses=_refusal)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    if bias is None:
        return _attend(q, k, v, _mask(*band(causal, window), q.shape[1], k.shape[1]), scale, dropout_p)
    # Each of its rows must start on 16 bytes.
    bias = torch.nn.functional.pad(bias, (0, -k.shape[1] % _ALIGNMENT)).contiguous()[..., : k.shape[1]]
    if q.shape[2] != k.shape[2]:
        bias = bias.unflatten(1, (k.shape[2], -1))
    return _attend(q, k, v, bias, scale, dropout_p)


@kernel(devices="cuda", empty_rows="undefined", deterministic_backward=False, refuses=_packed_refusal)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    left, right = band(causal, window)
    lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_kv.diff().tolist()
    mask = masks.BlockDiagonalMask.from_seqlens(*lengths, device=q.device)
    if left is not None:
        mask = mask.make_local_attention_from_bottomright(left + 1)
    elif right == 0:
        mask = mask.make_causal_from_bottomright()
    return _attend(q[None], k[None], v[None], mask, scale, dropout_p)[0]


@kernel(
    devices="cuda",
    empty_rows="undefined",
    page_sizes=(256, 512),
    differentiable=False,
    refuses=_paged_refusal,
)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    causal: bool = False,
) -> Tensor:
    kind = (
        masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        if causal
        else masks.PagedBlockDiagonalPaddedKeysMask
    )
    lengths = cu_seqlens_q.diff().tolist(), kv_lens.tolist()
    mask = kind.from_seqlens(*lengths, block_table, k.shape[1], device=q.device)
    return _attend(q[None], k.flatten(0, 1)[None], v.flatten(0, 1)[None], mask, scale, 0.0)[0]


def _mask(left: int | None, right: int | None, queries: int, keys: int) -> Any:
    if (left, right) == (None, None):
        return None
    if right != 0:
        return masks.LocalAttentionFromBottomRightMask(
            window_left=keys if left is None else left, window_right=queries if right is None else right
        )
    if left is None:
        return masks.LowerTriangularFromBottomRightMask()
    return masks.LowerTriangularFromBottomRightLocalAttentionMask(left + 1)  # it counts the query's own key


def _attend(q: Tensor, k: Tensor, v: Tensor, attn_bias: Any, scale: float, dropout_p: float) -> Tensor:
    """Grouped heads have an axis of their own, along which the caller must expand K and V."""
    if q.shape[2] != k.shape[2]:
        q = q.unflatten(2, (k.shape[2], -1))
        k, v = (tensor[:, :, :, None].expand(-1, -1, -1, q.shape[3], -1) for tensor in (k, v))
    out: Tensor = memory_efficient_attention(q, k, v, attn_bias, dropout_p, scale)
    return out.flatten(2, -2)
