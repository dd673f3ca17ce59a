"""NVIDIA's fmha_v2 kernels, as FlashInfer ships them for sm90 and sm120, in each of their four layouts."""

import math
from typing import Any

import flashinfer
import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel, masking, sequence_groups
from fmha_harness.adapters._band import Window, band
from fmha_harness.adapters.flashinfer import workspace

_SOFTCAP_HEAD_DIMS = (128, 256)


def _is_hopper() -> bool:
    return not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] == 9


def _refusal(case: FmhaArgs) -> str | None:
    causal, window, chunk, _ = masking(case)
    left, right = band(causal, window)
    limits = [
        (
            torch.cuda.is_available() and torch.cuda.get_device_capability()[0] not in (9, 12),
            "needs sm90 or sm12x",
        ),
        (any(group.queries > group.keys for group in sequence_groups(case)), "needs a key for each query"),
        (
            right or (right is None and (left is not None or chunk)),
            "has windows and chunks only under a causal mask",
        ),
        (
            chunk and (left is not None or chunk.bit_count() > 1),
            "has chunks of a power of two, without a window",
        ),
        (case.softcap and case.head_dim not in _SOFTCAP_HEAD_DIMS, "has a softcap only for d = 128 and 256"),
        (
            not _is_hopper() and (chunk or case.precision.startswith("e4m3")),
            "has chunks and e4m3 only on sm90",
        ),
    ]
    return next((f"FlashInfer's fmha_v2 {reason}" for is_beyond, reason in limits if is_beyond), None)


_DECLARED: dict[str, Any] = {
    "devices": "cuda",
    "precisions": ("fp16_fp32", "bf16", "e4m3"),
    "head_dims": (64, 128, 256),
    "contiguous": True,
    "differentiable": False,
    "compiles": True,
    "allows": "approximate_tanh",
    "refuses": _refusal,
}


@kernel(**_DECLARED)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk_size: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Q, and K and V in one tensor. Only this layout saves the softmax's maximum and sum."""
    scale *= q_scale * k_scale
    options = _options(out, cu_seqlens_q, cu_seqlens_kv, scale, v_scale, softcap, causal, window, chunk_size)
    result = _run((q, _stacked(k, v)), "CONTIGUOUS_Q_KV", save_softmax_stats=return_lse, **options)
    if not return_lse:
        return out
    top, total = result[1].unbind(-1)
    if _is_hopper():  # there it is that of the unscaled scores, or the capped ones, over sqrt(d)
        top = top * (math.sqrt(q.shape[-1]) * (1 if softcap else scale))
    return out, (top + total.log()).T


@kernel(equal_lengths=True, group_sizes=1, **_DECLARED)
def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk_size: int | None = None,
) -> None:
    scale *= q_scale * k_scale
    options = _options(out, cu_seqlens_q, cu_seqlens_kv, scale, v_scale, softcap, causal, window, chunk_size)
    _run(_stacked(q, k, v), "PACKED_QKV", **options)


@kernel(page_sizes=(32, 64, 128), cache="hnd", fused_cache=1, finite_padding=True, **_DECLARED)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk_size: int | None = None,
) -> None:
    pages, size, heads, dim = k.shape
    pool = k.as_strided((pages, 2, heads, size, dim), (k.stride(0), k.stride(0) // 2, size * dim, dim, 1))
    starts, scale = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)).int(), scale * q_scale * k_scale
    options = _options(out, cu_seqlens_q, starts, scale, v_scale, softcap, causal, window, chunk_size)
    _run((q, pool), "Q_PAGED_KV_HND", block_tables=block_table, **options)


@kernel(
    **_DECLARED
    | {
        "precisions": ("fp16_fp32", "bf16"),
        "head_dims": (128, 256, (192, 128)),
        "refuses": lambda case: (
            _refusal(case) if _is_hopper() else "FlashInfer's fmha_v2 has this layout only on sm90"
        ),
    }
)
def separate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    causal: bool = False,
    window: Window | None = None,
) -> None:
    options = _options(out, cu_seqlens_q, cu_seqlens_kv, scale, 1.0, None, causal, window, None)
    _run((q, k, v), "SEPARATE_Q_K_V", **options)


def _run(qkv: Any, layout: str, **options: Any) -> Any:
    return flashinfer.trtllm_fmha_v2_prefill(qkv, layout, workspace(options["out"].device), **options)


def _stacked(*tensors: Tensor) -> Tensor:
    """As bytes, since torch can't stack 8-bit floats everywhere."""
    return torch.stack([tensor.view(torch.uint8) for tensor in tensors], 1).view(tensors[0].dtype)


def _options(
    out: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    v_scale: float,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    chunk_size: int | None,
) -> dict[str, Any]:
    left, right = band(causal, window)
    mode = (
        "chunked"
        if chunk_size
        else "padding"
        if right is None
        else "causal"
        if left is None
        else "sliding_window"
    )
    return {
        "seq_lens": cu_seqlens_kv.diff(),
        "max_q_len": int(cu_seqlens_q.diff().max()),
        "max_kv_len": int(cu_seqlens_kv.diff().max()),
        "bmm1_scale": scale,
        "bmm2_scale": v_scale,
        "batch_size": len(cu_seqlens_q) - 1,
        "cum_seq_lens_q": cu_seqlens_q,
        "cum_seq_lens_kv": cu_seqlens_kv,
        "out": out,
        "logits_soft_cap_scale": softcap,
        "mask_mode": mode,
        "window_left": -1 if left is None else left,
        "chunked_attention_size": chunk_size or 0,
    }
