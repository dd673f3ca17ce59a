"""FlashAttention-4, the package flash-attn-4: dense, packed and paged.

Its `score_mod` and `mask_mod` are CuTe functions, for which the contract's torch functions can't stand.
"""

from typing import Any

import torch
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band
from fmha_harness.adapters._flash import ALLOWS, options

try:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
except ModuleNotFoundError as error:
    if error.name != "flash_attn":
        raise
    # That name alone would get the advice for flash-attn 2.
    raise ModuleNotFoundError(name="flash_attn.cute") from None

_HOPPER, _BLACKWELL = (9,), (10, 11)


def _refusal(case: FmhaArgs) -> str | None:
    major, _ = torch.cuda.get_device_capability()
    dims = (case.head_dim, case.head_dim_v or case.head_dim)
    is_grouped = case.num_kv_heads not in (None, case.num_head)
    is_split = dict(case.vary or ()).get("num_splits", "1") != "1"
    if any(dim % 8 or dim > 256 for dim in dims):
        return "flash-attn 4 needs a d and a dv that are multiples of 8, up to 256"
    if major in _BLACKWELL and max(dims) > 128 and dims not in ((192, 128), (256, 256)):
        return "above 128, flash-attn 4 takes only 192 with 128, and 256, on this GPU"
    if major in _HOPPER and case.backward and is_grouped and dims[0] != dims[1]:
        return "flash-attn 4's backward pass for grouped heads needs dv = d on this GPU"
    if major not in _HOPPER + _BLACKWELL and case.backward:
        return "flash-attn 4 has no deterministic backward pass on this GPU"
    if major not in _HOPPER + _BLACKWELL and is_split:
        return "this adapter splits the keys only on sm90 to sm110"
    return None


def _paged_refusal(case: FmhaArgs) -> str | None:
    if case.head_dim % 16 or (case.head_dim_v or 0) % 16:
        return "flash-attn 4 needs multiples of 16 for d and dv, unless a page is as long as its tile"
    return _refusal(case)


@kernel(devices="cuda", compiles=True, allows=ALLOWS, layout="bshd", refuses=_refusal)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = flash_attn_func(q, k, v, **_options(scale, softcap, causal, window, sinks, return_lse))
    return (out, lse) if return_lse else out


@kernel(devices="cuda", compiles=True, allows=ALLOWS, refuses=_refusal)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = flash_attn_varlen_func(
        *(q, k, v),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_kv,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_kv,
        **_options(scale, softcap, causal, window, sinks, return_lse),
    )
    return (out, lse) if return_lse else out


@kernel(
    devices="cuda",
    compiles=True,
    allows=ALLOWS,
    differentiable=False,
    finite_padding=True,  # it loads whole tiles of V
    vary={"num_splits": (1, 0, 2, 7)},
    refuses=_paged_refusal,
)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    scale: float,
    softcap: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    num_splits: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = flash_attn_varlen_func(
        *(q, k, v),
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_kv,
        seqused_k=kv_lens,
        page_table=block_table,
        num_splits=num_splits,
        **_options(scale, softcap, causal, window, sinks, return_lse),
    )
    return (out, lse) if return_lse else out


def _options(
    scale: float,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> dict[str, Any]:
    return options(scale, softcap, causal, window) | {
        "window_size": band(causal, window),  # an open side is None here, and not -1
        "learnable_sink": sinks,
        "deterministic": True,  # of the backward pass
        "return_lse": return_lse,
    }
