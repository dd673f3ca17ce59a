"""torch's `scaled_dot_product_attention`: as torch dispatches it, or on one back end."""

import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fmha_harness import FmhaArgs, kernel
from fmha_harness.cases.geometry import masking, sequence_groups

_HAS_GQA = torch.__version__ >= "2.5"
_NO_KERNEL = re.compile("No available kernel|No viable backend")
_FUSED: dict[str, dict[str, Any]] = {
    "cpu": {"gradient_tile": 32},  # it sums gradients in the input type: see docs/libraries.md
    "cuda": {"deterministic_backward": False},  # they sum dQ with atomics
}
_MAY_BE_CUDNN = _FUSED | {"cuda": {"deterministic": False, "deterministic_backward": False}}
"""As torch documents. With one query, an element differs now and then between calls."""


def _adapter(backend: SDPBackend | None, **declared: Any) -> Callable[..., Tensor]:
    usual = {"precisions": ("fp16_fp32", "bf16", "fp32"), "on": {} if backend == SDPBackend.MATH else _FUSED}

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
        if group > 1 and _takes_groups(backend):
            options["enable_gqa"] = True
        elif group > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        try:
            with nullcontext() if backend is None else sdpa_kernel(backend):
                return scaled_dot_product_attention(q, k, v, mask, dropout_p, **options)
        except RuntimeError as error:
            if _NO_KERNEL.search(str(error)):
                raise NotImplementedError(f"torch has no {backend} kernel for this case") from error
            raise

    return attention


def _takes_groups(backend: SDPBackend | None) -> bool:
    return _HAS_GQA and backend != SDPBackend.EFFICIENT_ATTENTION


def _refusal(backend: SDPBackend, case: FmhaArgs) -> str | None:
    if not all(group.queries and group.keys for group in sequence_groups(case)):
        return "torch's fused kernels take no empty sequence"
    if torch.cuda.is_available() and not case.force_cpu and case.torch_device in (None, "cuda"):
        return (
            None if _offered(backend, case) else "torch says that this back end does not take the case here"
        )
    if backend != SDPBackend.FLASH_ATTENTION:
        return None  # a dry run, with no GPU to ask about
    if case.head_dim_v not in (None, case.head_dim):
        return "torch's flash kernels need dv = d"
    return "torch's CPU flash kernel has no dropout" if case.dropout_p else None


def _offered(backend: SDPBackend, case: FmhaArgs) -> bool:
    """The limits differ with the GPU and with the releases of torch and cuDNN, so torch is asked."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}.get(case.precision, torch.float16)
    heads, hidden = case.num_head, masking(case)
    kv_heads = (case.num_kv_heads or heads) if _takes_groups(backend) else heads
    options: dict[str, Any] = {"enable_gqa": True} if kv_heads != heads else {}

    def blank(*shape: int, trained: bool = case.backward) -> Tensor:
        return torch.empty(shape[-1], dtype=dtype, device="cuda").expand(shape).requires_grad_(trained)

    for batch, queries, keys in sequence_groups(case):
        q, k = blank(batch, heads, queries, case.head_dim), blank(batch, kv_heads, keys, case.head_dim)
        v = blank(batch, kv_heads, keys, case.head_dim_v or case.head_dim)
        as_data = hidden.pattern or (hidden.causal and queries != keys)
        mask = blank(batch, heads, queries, keys, trained=False) if as_data else None
        causal = hidden.causal and not as_data
        try:
            with sdpa_kernel(backend), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # it warns of each back end that is turned off
                torch._fused_sdp_choice(q, k, v, mask, case.dropout_p or 0.0, causal, **options)
        except RuntimeError as error:
            if _NO_KERNEL.search(str(error)):
                return False
            raise
    return True


def _fused(backend: SDPBackend, **declared: Any) -> Callable[..., Tensor]:
    return _adapter(backend, refuses=partial(_refusal, backend), **declared)


attention = _adapter(None, on=_MAY_BE_CUDNN)
math = _adapter(SDPBackend.MATH)
flash = _fused(SDPBackend.FLASH_ATTENTION)
efficient = _fused(SDPBackend.EFFICIENT_ATTENTION, devices="cuda")
cudnn = _fused(SDPBackend.CUDNN_ATTENTION, devices="cuda", precisions=("fp16_fp32", "bf16"), on=_MAY_BE_CUDNN)
