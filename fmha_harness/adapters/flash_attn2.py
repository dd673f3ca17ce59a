"""FlashAttention-2, the package flash-attn: dense, packed and paged."""

import flash_attn
from torch import Tensor

from fmha_harness import FmhaArgs, kernel
from fmha_harness.adapters._band import Window
from fmha_harness.adapters._flash import answer, longest, options


def _refusal(case: FmhaArgs) -> str | None:
    if case.head_dim > 256 or case.head_dim_v not in (None, case.head_dim):
        return "flash-attn 2 needs dv = d, up to 256"
    if case.softcap and case.dropout_p:
        return "flash-attn 2 has no dropout beside a softcap"
    return None


@kernel(layout="bshd", devices="cuda", refuses=_refusal)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn.flash_attn_func(
        *(q, k, v, dropout_p),
        alibi_slopes=alibi_slopes,
        deterministic=True,  # of the backward pass
        return_attn_probs=return_lse,
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)


@kernel(devices="cuda", refuses=_refusal)
def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_kv, longest(cu_seqlens_q), longest(cu_seqlens_kv), dropout_p),
        alibi_slopes=alibi_slopes,
        deterministic=True,
        return_attn_probs=return_lse,
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)


@kernel(devices="cuda", page_sizes=(256, 512), differentiable=False, refuses=_refusal)
def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    scale: float,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    result = flash_attn.flash_attn_with_kvcache(
        *(q, k, v),
        cache_seqlens=kv_lens,
        block_table=block_table,
        alibi_slopes=alibi_slopes,
        return_softmax_lse=return_lse,
        **options(scale, softcap, causal, window),
    )
    return answer(result, return_lse)
