"""torch's `scaled_dot_product_attention`: as torch dispatches it, or on one back end."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_harness import kernel

_HAS_GQA = torch.__version__ >= "2.5"
_CPU_FLASH_TILE = 32
"""Its smallest tile of rows. It sums gradients in the input type: see docs/gradients.md."""


def _adapter(backend: SDPBackend | None, **declared: Any) -> Callable[..., Tensor]:
    # The fused CUDA kernels sum dQ with atomics.
    in_order = backend == SDPBackend.MATH or not torch.backends.cuda.is_built()
    usual = {"precisions": ("fp16_fp32", "bf16", "fp32"), "deterministic_backward": in_order}

    @kernel(propagates_nan=True, **usual | declared)
    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        causal: bool = False,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
    ) -> Tensor:
        queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        if causal and (mask is not None or queries != keys):
            # torch aligns its causal mask at the top left, and takes none beside a mask of ours.
            below = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
            mask, causal = below if mask is None else mask & below, False
        options: dict[str, Any] = {"is_causal": causal, "scale": scale}
        if group > 1 and _HAS_GQA and backend != SDPBackend.EFFICIENT_ATTENTION:
            options["enable_gqa"] = True
        elif group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        try:
            with nullcontext() if backend is None else sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, mask, dropout_p, **options)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise NotImplementedError(f"torch has no {backend} kernel for this case") from error
            raise

    return attention


def _lengths_refusal(case: Any) -> str | None:
    lengths = (*(case.q_lens or ()), *(case.kv_lens or ()), case.seq_len, case.min_seq_len, case.seq_len_q)
    return "torch's fused kernels take no empty sequence" if 0 in lengths else None


def _flash_refusal(case: Any) -> str | None:
    if case.head_dim_v not in (None, case.head_dim):
        return "torch's flash kernels need dv = d"
    if torch.cuda.is_available() and not case.force_cpu:
        lopsided = case.seq_len_q not in (None, case.seq_len) or case.q_lens != case.kv_lens
        if case.precision == "fp32" or case.head_dim > 256:
            return "torch's CUDA flash kernel has neither fp32 nor d above 256"
        if case.mask_pattern or case.custom_mask or (case.causal and lopsided):
            return "torch's CUDA flash kernel takes no mask"
    elif case.dropout_p:
        return "torch's CPU flash kernel has no dropout"
    return _lengths_refusal(case)


def _aligned_refusal(case: Any, largest: int) -> str | None:
    if any(size % 8 or size > largest for size in (case.head_dim, case.head_dim_v or 8)):
        return f"this back end needs head sizes that are multiples of 8, up to {largest}"
    return _lengths_refusal(case)


attention = _adapter(None, gradient_tile=_CPU_FLASH_TILE)
math = _adapter(SDPBackend.MATH)
flash = _adapter(SDPBackend.FLASH_ATTENTION, gradient_tile=_CPU_FLASH_TILE, refuses=_flash_refusal)
efficient = _adapter(
    SDPBackend.EFFICIENT_ATTENTION, devices="cuda", refuses=lambda case: _aligned_refusal(case, 65536)
)
cudnn = _adapter(
    SDPBackend.CUDNN_ATTENTION,
    devices="cuda",
    precisions=("fp16_fp32", "bf16"),
    refuses=lambda case: _aligned_refusal(case, 128),
)
