"""torch's `varlen_attn`, on packed and on paged keys.

It calls torch's own copy of flash-attn 2. From torch 2.14, on sm90 and sm100, it calls cuDNN for more than
128 queries with no mask and no grouped heads. So the declarations are those that hold for both.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window, band
from fmha_harness.adapters._flash import answer, folds_an_empty_sequence, sides
from fmha_harness.cases.geometry import masking

_PARAMETERS = inspect.signature(varlen_attn).parameters
"""Each release has added some."""


def _lacks(*names: str) -> str | None:
    return next(
        (f"this torch's varlen_attn has no {name}" for name in names if name not in _PARAMETERS), None
    )


def _refusal(case: FmhaArgs) -> str | None:
    if case.head_dim % 8 or case.head_dim > 256 or case.head_dim_v not in (None, case.head_dim):
        return "torch's flash attention needs dv = d, a multiple of 8 up to 256"
    _, right = band(masking(case).causal, masking(case).window)
    if right is None and folds_an_empty_sequence(case):  # it says causal by a window, so that never folds
        return "torch's flash attention can't decode grouped heads beside a sequence with no query"
    is_grouped = case.num_kv_heads not in (None, case.num_head)
    return _lacks("scale", "window_size") or (_lacks("enable_gqa") if is_grouped else None)


# cuDNN does not promise equal bits, and both backward passes add dQ up with atomics.
@kernel(
    devices="cuda",
    deterministic=False,
    deterministic_backward=False,
    differentiable_lse=False,
    refuses=_refusal,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    scale: float,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    result = varlen_attn(
        *(q, k, v, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv),
        **_options(q, k, scale, causal, window, return_lse),
    )
    return answer(result, return_lse)


@kernel(
    devices="cuda",
    page_sizes=(256, 512),
    differentiable=False,
    deterministic=False,
    finite_padding=True,  # cuDNN multiplies the masked rows of V by 0
    vary={"num_splits": (None, 1)},
    refuses=lambda case: _lacks("block_table", "num_splits") or _refusal(case),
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
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
    num_splits: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    cu_seqlens_kv = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)).int()
    result = varlen_attn(
        *(q, k, v, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv),
        seqused_k=kv_lens,
        block_table=block_table,
        num_splits=num_splits,
        **_options(q, k, scale, causal, window, return_lse),
    )
    return answer(result, return_lse)


def _options(
    q: Tensor, k: Tensor, scale: float, causal: bool, window: Window | None, return_lse: bool
) -> dict[str, Any]:
    """The LSE comes as [heads, tokens], as the operator's meta function has it and its docstring does not."""
    return {
        "scale": scale,
        "window_size": sides(band(causal, window)),
        "return_aux": AuxRequest(lse=return_lse),
        **({"enable_gqa": True} if q.shape[-2] != k.shape[-2] else {}),
    }
