"""`jax.nn.dot_product_attention`, as XLA compiles it."""

import inspect
import math
import os
from typing import Any

import jax
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band, band_mask

# JAX would take three quarters of a GPU's memory at once, and leave the oracle too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_HAS_LSE = "return_residual" in inspect.signature(jax.nn.dot_product_attention).parameters
_compiled = jax.jit(
    jax.nn.dot_product_attention,
    static_argnames=("scale", "is_causal", "local_window_size", *(["return_residual"] if _HAS_LSE else [])),
)


def _refusal(case: FmhaArgs) -> str | None:
    if case.head_dim_v not in (None, case.head_dim):
        return "JAX needs dv = d"
    if case.save_softmax and not _HAS_LSE:
        return "JAX returns the LSE only from 0.8.1"
    if case.save_softmax and case.precision != "fp32":
        return "JAX returns the LSE in the type of its inputs, not in fp32"
    return None


@kernel(
    layout="bshd",
    precisions=("fp32", "bf16", "fp16_fp32"),  # most cases take the first, and fp16 fails on a CPU
    devices="cuda" if jax.default_backend() == "gpu" else "cpu",
    contiguous=True,
    differentiable=False,
    refuses=_refusal,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    mask: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    queries, keys = q.shape[1], k.shape[1]
    visible = band_mask(queries, keys, band(causal, window), q.device)[None, None]
    visible = visible if mask is None else mask & visible
    options: dict[str, Any] = {"scale": scale, "is_causal": causal}
    if queries != keys and (causal or window):  # JAX aligns both at the top left
        mask, options["is_causal"] = visible, False
    elif window:
        options["local_window_size"] = tuple(keys if side is None else side for side in window)
    if return_lse:
        options["return_residual"] = True
    bias = None if alibi_slopes is None else _alibi(alibi_slopes, queries, keys)
    arrays = [t if t is None else jax.dlpack.from_dlpack(t.contiguous()) for t in (q, k, v, bias, mask)]
    with jax.default_matmul_precision("highest"):  # or a GPU would round fp32 to TF32
        result = jax.block_until_ready(_compiled(*arrays, **options))

    # JAX promises nothing for a row with no visible key. It gives the mean of V there.
    empty = ~visible.any(-1)
    out = from_dlpack(result[0] if return_lse else result).masked_fill(empty.mT[..., None], 0)
    return (out, from_dlpack(result[1]).mT.masked_fill(empty, -math.inf)) if return_lse else out


def _alibi(slopes: Tensor, queries: int, keys: int) -> Tensor:
    position = torch.arange(keys - queries, keys, device=slopes.device)
    distance = (position[:, None] - torch.arange(keys, device=slopes.device)).abs()
    return -slopes[None, :, None, None] * distance
